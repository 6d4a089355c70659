/* Laying a PEFT LoRA adapter over a checkpoint, which then reads as the merged model. */
#ifndef ISB_MODEL_ADAPTER_ADAPTER_H
#define ISB_MODEL_ADAPTER_ADAPTER_H

#include "formats/spelling.h"
#include "model/adapter/settings.h"

typedef struct isb_adapter {
    const char *folder;
    const isb_lora_settings *settings;
    /* NULL, or the tensor that is both the embeddings and the head. An adapter unties them. */
    const char *tied;
    const isb_tensor_spelling *spelling; /* that the checkpoint has been brought to */
    bool keeps_fp32; /* merged values are not rounded to the checkpoint's encoding */
} isb_adapter;

/* After a failure the checkpoint can only be destroyed. */
isb_status isb_adapter_apply(const isb_adapter *adapter, isb_checkpoint *checkpoint,
                             isb_error *err);

#endif
