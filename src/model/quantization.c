#include "model/quantization.h"

#include "base/memory.h"
#include "formats/fp8.h"

#include <strings.h>

enum {
    PLAIN_BITS = 16 /* of a module that is left as it was */
};

/* Refuses the key unless it is absent or one of `known`, in any letter case. */
static void require_among(const isb_config *config, const char *key, const char *const *known)
{
    const char *value = isb_config_string(config, key, known[0]);
    while (*known && strcasecmp(*known, value) != 0)
        known++;
    if (!*known)
        isb_config_fail(config, ISB_UNSUPPORTED, "quantization_config: %s \"%s\" is not supported",
                        key, value);
}

static bool has_value(const isb_config *config, const char *key, const char *value)
{
    return strcasecmp(isb_config_string(config, key, ""), value) == 0;
}

static int32_t read_bits(const isb_config *config, const char *key)
{
    int32_t bits = isb_config_count(config, key, ISB_REQUIRED, INT32_MAX);
    if (bits != 4 && bits != 8)
        isb_config_fail(config, ISB_UNSUPPORTED,
                        "quantization_config: %s %d is not supported, only 4 and 8", key, bits);
    return bits;
}

static void allow_blocks(isb_quantization *out, isb_encoding encoding)
{
    /* A CPU widens FP8, so every other encoding may take less. */
    if (out->smallest == ISB_NO_ENCODING || isb_describe_encoding(encoding).block_bytes <
                                                isb_describe_encoding(out->smallest).block_bytes)
        out->smallest = encoding;
}

static void allow_integers(isb_quantization *out, int32_t bits)
{
    allow_blocks(out, bits == 4 ? ISB_ENCODING_Q4_0 : ISB_ENCODING_Q8_0);
}

typedef void section_reader(const isb_config *section, isb_quantization *out);

/* For each member of the object under `key`. */
static void read_each(const isb_config *config, const char *key, section_reader *read,
                      isb_quantization *out)
{
    isb_config all = isb_config_section(config, key);
    for (void *at = json_object_iter(all.json); at; at = json_object_iter_next(all.json, at)) {
        isb_config one = isb_config_section(&all, json_object_iter_key(at));
        read(&one, out);
    }
}

static void read_block(const isb_config *config, const char *key, int64_t block[2])
{
    const json_t *sizes = isb_config_get(config, key);
    for (size_t i = 0; i < 2; i++)
        block[i] = json_integer_value(json_array_get(sizes, i));
    if (json_array_size(sizes) != 2 || ISB_MIN(block[0], block[1]) < 1 ||
        ISB_MAX(block[0], block[1]) > ISB_MAX_SIZE)
        isb_config_fail(config, ISB_DAMAGED, "%s must be two sizes from 1 to %d", key,
                        ISB_MAX_SIZE);
}

static void read_fp8(const isb_config *scheme, isb_quantization *out)
{
    const json_t *sizes = json_object_get(scheme->json, "weight_block_size");
    isb_config_only(scheme, "fmt", "\"e4m3\"");
    allow_blocks(out, ISB_ENCODING_FP8_128);
    if (!sizes)
        out->packed.packer = ISB_PACKED_BY_ROW;
    else if (json_is_null(sizes)) /* each matrix is one block */
        out->fp8_block[0] = out->fp8_block[1] = ISB_MAX_SIZE;
    else
        read_block(scheme, "weight_block_size", out->fp8_block);
}

static void read_fbgemm(const isb_config *scheme, isb_quantization *out)
{
    (void)scheme;
    allow_blocks(out, ISB_ENCODING_FP8_128);
    out->packed.packer = ISB_PACKED_BY_ROW;
}

/* It shows in its tensors' names. */
static void read_mxfp4(const isb_config *scheme, isb_quantization *out)
{
    (void)scheme;
    allow_blocks(out, ISB_ENCODING_MXFP4);
}

static void read_awq(const isb_config *scheme, isb_quantization *out)
{
    isb_config_only(scheme, "bits", "4");
    isb_config_only(scheme, "zero_point", "true");
    require_among(scheme, "version", ISB_NAMES("gemm"));
    require_among(scheme, "format", ISB_NAMES("gemm"));
    require_among(scheme, "checkpoint_format", ISB_NAMES("gemm"));
    if (has_value(scheme, "backend", "llm-awq"))
        isb_config_refuse(scheme, "backend");
    out->packed.packer = ISB_PACKED_BY_AWQ;
    allow_integers(out, 4);
}

/* GPTQModel's settings for the modules that match a pattern. */
static void read_gptq_exception(const isb_config *settings, isb_quantization *out)
{
    if (isb_config_count(settings, "bits", PLAIN_BITS, INT32_MAX) != PLAIN_BITS)
        allow_integers(out, read_bits(settings, "bits"));
    isb_config_refuse(settings, "adapter");
    out->packed.is_symmetric &= isb_config_flag(settings, "sym", true);
    out->packed.needs_groups &= isb_config_flag(settings, "desc_act", true);
}

static void read_gptq(const isb_config *scheme, isb_quantization *out)
{
    const char *key = isb_config_either(scheme, "format", "checkpoint_format");
    allow_integers(out, read_bits(scheme, "bits"));
    require_among(scheme, key, ISB_NAMES("gptq", "gptq_v2"));
    isb_config_only(scheme, "is_marlin_format", "false");
    require_among(scheme, "pack_dtype", ISB_NAMES("int32"));
    isb_config_refuse(scheme, "adapter");
    out->packed.packer = ISB_PACKED_BY_GPTQ;
    out->packed.zeros_lack_one = !has_value(scheme, key, "gptq_v2");
    out->packed.is_symmetric = isb_config_flag(scheme, "sym", false);
    out->packed.needs_groups = isb_config_flag(scheme, "desc_act", false);
    read_each(scheme, "dynamic", read_gptq_exception, out);
}

static void require_known_format(const isb_config *config)
{
    require_among(config, "format",
                  ISB_NAMES("pack-quantized", "int-quantized", "float-quantized", "naive-quantized",
                            "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision",
                            "dense"));
}

static void read_block_structure(const isb_config *weights, isb_packed_format *out)
{
    int64_t block[2];
    read_block(weights, "block_structure", block);
    if (out->block_rows && (out->block_rows != block[0] || out->block_columns != block[1]))
        isb_config_fail(weights, ISB_UNSUPPORTED, "several block_structures are not supported");
    out->block_rows = block[0];
    out->block_columns = block[1];
}

static void read_group(const isb_config *group, isb_quantization *out)
{
    isb_config weights = isb_config_section(group, "weights");
    require_known_format(group);
    if (!weights.json)
        return;
    out->packed.packer = ISB_PACKED_BY_ROW;
    int32_t bits = isb_config_has(&weights, "num_bits") ? read_bits(&weights, "num_bits") : 8;
    require_among(&weights, "type", ISB_NAMES("int", "float"));
    require_among(&weights, "strategy",
                  ISB_NAMES("tensor", "channel", "group", "tensor_group", "block"));
    if (has_value(&weights, "strategy", "block"))
        read_block_structure(&weights, &out->packed);
    if (has_value(&weights, "type", "float")) {
        isb_config_only(&weights, "symmetric", "true");
        /* NVFP4 is no smaller. */
        allow_blocks(out, bits == 4 ? ISB_ENCODING_MXFP4 : ISB_ENCODING_FP8_128);
        return;
    }
    allow_integers(out, bits);
    out->packed.needs_zeros &= !isb_config_flag(&weights, "symmetric", true);
    out->packed.needs_groups &= has_value(&weights, "actorder", "group");
}

static void read_compressed_tensors(const isb_config *scheme, isb_quantization *out)
{
    isb_config sparsity = isb_config_section(scheme, "sparsity_config");
    require_known_format(scheme);
    require_among(&sparsity, "format", ISB_NAMES("dense"));
    isb_config_refuse(scheme, "moe_sparsity_config");
    if (json_object_size(isb_config_get(scheme, "transform_config")) > 0)
        isb_config_fail(scheme, ISB_UNSUPPORTED,
                        "quantization_config: transform_config is not supported");
    out->packed.needs_zeros = out->packed.needs_groups = true; /* until a group does without */
    read_each(scheme, "config_groups", read_group, out);
    if (out->packed.packer && has_value(scheme, "format", "dense"))
        isb_config_fail(scheme, ISB_UNSUPPORTED,
                        "quantization_config: format \"dense\" is not supported: its weights have "
                        "yet to be compressed");
    if (!out->packed.packer)
        out->packed.needs_zeros = out->packed.needs_groups = false;
    /* Even with plain weights, the scales of the KV cache are to be dropped. */
    out->packed.packer = ISB_PACKED_BY_ROW;
}

static void read_algorithm(const isb_config *settings, isb_quantization *out)
{
    require_among(
        settings, "quant_algo",
        ISB_NAMES("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"));
    out->packed.packer = ISB_PACKED_BY_ROW;
    if (has_value(settings, "quant_algo", "NVFP4") ||
        has_value(settings, "quant_algo", "W4A16_NVFP4"))
        allow_blocks(out, ISB_ENCODING_MXFP4); /* NVFP4 is no smaller */
    else
        allow_blocks(out, ISB_ENCODING_FP8_128);
}

static void read_modelopt(const isb_config *scheme, isb_quantization *out)
{
    isb_config nested = isb_config_section(scheme, "quantization"); /* as in hf_quant_config.json */
    const isb_config *settings = nested.json ? &nested : scheme;
    read_algorithm(settings, out);
    read_each(settings, "quantized_layers", read_algorithm, out);
}

isb_quantization isb_quantization_read(const isb_config *config, bool keeps_fp32)
{
    static const struct {
        const char *name;
        section_reader *read;
    } methods[] = {
        {"fp8", read_fp8},           {"fbgemm_fp8", read_fbgemm},
        {"mxfp4", read_mxfp4},       {"awq", read_awq},
        {"gptq", read_gptq},         {"compressed-tensors", read_compressed_tensors},
        {"modelopt", read_modelopt},
    };
    isb_quantization out = {.packed.widened = keeps_fp32 ? ISB_ENCODING_F32 : ISB_ENCODING_BF16};
    if (!isb_config_has(config, "quantization_config"))
        return out;
    isb_config scheme = isb_config_section(config, "quantization_config");
    const char *method = isb_config_string(&scheme, "quant_method", "");
    for (size_t i = 0; i < ISB_COUNT(methods); i++) {
        if (strcmp(method, methods[i].name) == 0) {
            methods[i].read(&scheme, &out);
            return out;
        }
    }
    isb_config_fail(config, ISB_UNSUPPORTED,
                    "quantization_config is not supported with quant_method \"%s\": only with fp8, "
                    "fbgemm_fp8, mxfp4, awq, gptq, compressed-tensors and modelopt",
                    method);
    return out;
}

isb_status isb_quantization_apply(const isb_quantization *stored, isb_checkpoint *checkpoint,
                                  isb_error *err)
{
    if (stored->fp8_block[0] > 0)
        return isb_checkpoint_widen_fp8(checkpoint, stored->fp8_block[0], stored->fp8_block[1],
                                        err);
    return stored->packed.packer ? isb_checkpoint_unpack(checkpoint, &stored->packed, err) : ISB_OK;
}
