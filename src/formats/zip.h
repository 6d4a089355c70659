/* The members of a zip archive, and where in the file they lie. */
#ifndef ISB_FORMATS_ZIP_H
#define ISB_FORMATS_ZIP_H

#include "formats/checkpoint.h"

typedef struct isb_zip isb_zip;

/* Members are named from the one folder that holds them all. Messages leave out the file's path. */
isb_status isb_zip_open(const isb_tensor_file *file, isb_zip **out, isb_error *err);
void isb_zip_destroy(isb_zip *zip);

bool isb_zip_has(const isb_zip *zip, const char *name);

/* Reads a whole member, checks its CRC and adds a NUL. The caller frees `*bytes` either way. */
isb_status isb_zip_read(isb_zip *zip, const char *name, size_t max_bytes, char **bytes,
                        size_t *n_bytes, isb_error *err);

/* Finds an uncompressed member, so that it can be read in place. */
isb_status isb_zip_locate(isb_zip *zip, const char *name, uint64_t *offset, uint64_t *n_bytes,
                          isb_error *err);

#endif
