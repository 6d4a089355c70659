/* What torch.save writes: a zip archive with a pickle of the tensors, and a member per storage. */
#ifndef ISB_FORMATS_PYTORCH_H
#define ISB_FORMATS_PYTORCH_H

#include "formats/checkpoint.h"

/* Appends the tensors of `file` to the checkpoint. Each lies inside the file; they may overlap. */
isb_status isb_pytorch_list(const isb_tensor_file *file, isb_checkpoint *checkpoint,
                            isb_error *err);

#endif
