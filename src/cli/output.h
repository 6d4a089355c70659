/* Where results go. */
#ifndef ISB_CLI_OUTPUT_H
#define ISB_CLI_OUTPUT_H

#include "options.h"

/* Whether a path is given, and is not "-". */
bool is_named(const char *path);

/* Says early, before a model is loaded, whether open_output would fail or refuse. */
bool check_output(const options *flags, isb_error *err);

bool is_regular(FILE *file);

/* NULL on failure. A file is locked and, unless the job resumes, emptied. */
FILE *open_output(const options *flags, isb_error *err);

/* Both report any write that failed. Standard output is left open. */
bool flush_output(FILE *file, const options *flags, isb_error *err);
bool close_output(FILE *file, const options *flags, isb_error *err);

#endif
