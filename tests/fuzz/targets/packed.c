/* The input is config.json and a safetensors header, each ending in a NUL, and then the
 * tensors' data. */
#include "formats/spelling.h"
#include "harness.h"
#include "model/quantization.h"

static void unpack(const isb_config *config, bool keeps_fp32)
{
    isb_error err = {ISB_OK, ""};
    isb_checkpoint *checkpoint = NULL;
    isb_quantization stored = isb_quantization_read(config, keeps_fp32);
    if (accepted(config->fault->status, config->fault) &&
        accepted(isb_checkpoint_open(scratch_folder(), NULL, &checkpoint, &err), &err) &&
        accepted(isb_quantization_apply(&stored, checkpoint, &err), &err) &&
        accepted(isb_checkpoint_respell(checkpoint, &(isb_tensor_spelling){0}, &err), &err))
        read_tensors(checkpoint);
    isb_checkpoint_destroy(checkpoint);
}

int LLVMFuzzerTestOneInput(const char *data, size_t n_bytes)
{
    isb_string rest = {data, n_bytes};
    write_file("config.json", take_field(&rest));
    isb_string header = take_field(&rest);
    write_safetensors("model.safetensors", header, rest);
    isb_error fault = {ISB_OK, ""};
    isb_config config = {.folder = scratch_folder(), .file = "config.json", .fault = &fault};
    if (accepted(isb_json_read(config.folder, config.file, &config.json, &fault), &fault)) {
        unpack(&config, false);
        unpack(&config, true);
    }
    json_decref(config.json);
    return 0;
}
