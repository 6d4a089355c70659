/* The input is adapter_config.json and the safetensors headers of a model and of its adapter, each
 * ending in a NUL. Their data is zeros. */
#include "model/adapter/adapter.h"
#include "harness.h"

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    static const char zeros[1024];
    const isb_string values = {zeros, sizeof zeros};
    isb_string rest = {data, n_bytes};
    write_file(ISB_ADAPTER_FILE, take_field(&rest));
    write_safetensors("model.safetensors", take_field(&rest), values);
    write_safetensors("adapter_model.safetensors", take_field(&rest), values);
    isb_error err;
    isb_lora_settings *settings = NULL;
    isb_checkpoint *model = NULL;
    if (accepted(isb_lora_settings_read(scratch_folder(), &settings, &err), &err) &&
        accepted(isb_checkpoint_open(scratch_folder(), NULL, &model, &err), &err)) {
        isb_adapter adapter = {scratch_folder(), settings, "embed.weight",
                               &(isb_tensor_spelling){0}, n_bytes % 2};
        if (accepted(isb_adapter_apply(&adapter, model, &err), &err))
            read_tensors(model);
    }
    isb_checkpoint_destroy(model);
    isb_lora_settings_destroy(settings);
    return 0;
}
