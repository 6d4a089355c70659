/* The input is adapter_config.json and the safetensors headers of a model and of its adapter, each
 * ending in a NUL. Their data is zeros. */
#include "model/adapter/adapter.h"
#include "base/buffer.h"
#include "harness.h"

#include <stdlib.h>

static void write_tensors(const char *name, isb_string header)
{
    static const char data[1024];
    isb_buffer file = {0};
    isb_buffer_append(&file, &(uint64_t){header.n_bytes}, sizeof(uint64_t));
    isb_buffer_append(&file, header.text, header.n_bytes);
    isb_buffer_append(&file, data, sizeof data);
    write_file(name, (isb_string){file.bytes, file.n_bytes});
    free(file.bytes);
}

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    isb_string rest = {data, n_bytes};
    write_file(ISB_ADAPTER_FILE, take_field(&rest));
    write_tensors("model.safetensors", take_field(&rest));
    write_tensors("adapter_model.safetensors", take_field(&rest));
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
