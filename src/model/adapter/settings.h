/* A LoRA adapter's adapter_config.json, as PEFT reads it. */
#ifndef ISB_MODEL_ADAPTER_SETTINGS_H
#define ISB_MODEL_ADAPTER_SETTINGS_H

#include "base/error.h"

typedef struct isb_lora_settings isb_lora_settings;

/* Refuses whatever cannot be merged. `folder` must outlive the result. */
isb_status isb_lora_settings_read(const char *folder, isb_lora_settings **out, isb_error *err);
void isb_lora_settings_destroy(isb_lora_settings *settings);

/* Whether target_parameters names this parameter. */
bool isb_lora_targets(const isb_lora_settings *settings, const char *parameter);

/* `key` names a module, or a parameter that is targeted. */
isb_status isb_lora_scaling(const isb_lora_settings *settings, const char *key, int64_t *rank,
                            float *scale, isb_error *err);

#endif
