/* The input is config.json and a safetensors header, each ending in a NUL, and then the
 * tensors' data. */
#include "base/buffer.h"
#include "formats/spelling.h"
#include "harness.h"
#include "model/quantization.h"

#include <stdlib.h>

static void write_tensors(isb_string rest)
{
    isb_string header = take_field(&rest);
    isb_buffer file = {0};
    isb_buffer_append(&file, &(uint64_t){header.n_bytes}, sizeof(uint64_t));
    isb_buffer_append(&file, header.text, header.n_bytes);
    isb_buffer_append(&file, rest.text, rest.n_bytes);
    write_file("model.safetensors", (isb_string){file.bytes, file.n_bytes});
    free(file.bytes);
}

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
    write_tensors(rest);
    isb_error fault = {ISB_OK, ""};
    isb_config config = {.folder = scratch_folder(), .file = "config.json", .fault = &fault};
    if (accepted(isb_json_read(config.folder, config.file, &config.json, &fault), &fault)) {
        unpack(&config, false);
        unpack(&config, true);
    }
    json_decref(config.json);
    return 0;
}
