/* The header of a safetensors file. */
#ifndef ISB_FORMATS_SAFETENSORS_H
#define ISB_FORMATS_SAFETENSORS_H

#include "formats/checkpoint.h"

/* Appends the tensors of `file` to the checkpoint. Each lies inside the file and overlaps none. */
isb_status isb_safetensors_list(const isb_tensor_file *file, isb_checkpoint *checkpoint,
                                isb_error *err);

#endif
