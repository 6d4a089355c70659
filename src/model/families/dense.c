/* What Llama and its descendants share: config keys and weight names. */
#include "base/memory.h"
#include "model/families/families.h"

#include <stdio.h>
#include <stdlib.h>

#define PARTS(...) ((const isb_part[]){__VA_ARGS__, {NULL, 0}})

typedef struct builder {
    isb_weights *weights;
    const isb_config *config;
    char prefix[32];
} builder;

static const isb_weight *gains(builder *build, const char *name, int32_t width)
{
    return isb_weights_declare(build->weights, build->config, ISB_GAINS, build->prefix,
                               PARTS({name, width}), 1);
}

static isb_linear linear(builder *build, isb_weight_kind kind, const isb_part *parts,
                         int32_t n_inputs, bool bias)
{
    isb_linear out = {NULL, NULL};
    out.matrix =
        isb_weights_declare(build->weights, build->config, kind, build->prefix, parts, n_inputs);
    if (bias)
        out.bias =
            isb_weights_declare(build->weights, build->config, ISB_BIASES, build->prefix, parts, 1);
    return out;
}

static isb_heads read_heads(const isb_config *config, int32_t hidden, int32_t default_width)
{
    isb_heads heads;
    heads.n_query = isb_config_count(config, "num_attention_heads", ISB_REQUIRED,
                                     ISB_MAX_SIZE / ISB_MAX_HEAD_WIDTH);
    heads.n_kv = isb_config_count(config, "num_key_value_heads", heads.n_query, heads.n_query);
    heads.width =
        isb_config_count(config, "head_dim", default_width ? default_width : hidden / heads.n_query,
                         ISB_MAX_HEAD_WIDTH);
    if (heads.n_query % heads.n_kv != 0)
        isb_config_fail(config, ISB_DAMAGED,
                        "num_key_value_heads %d does not divide num_attention_heads %d", heads.n_kv,
                        heads.n_query);
    if (heads.width % 2 != 0)
        isb_config_fail(config, ISB_DAMAGED, "head_dim %d is odd, so it cannot be rotated in pairs",
                        heads.width);
    return heads;
}

static void describe_attention(builder *build, const isb_network *network,
                               const isb_dense_traits *traits, isb_block *block)
{
    int32_t hidden = network->hidden_size;
    int32_t queries = network->heads.n_query * network->heads.width;
    int32_t keys = network->heads.n_kv * network->heads.width;
    block->mixer.kind = ISB_ATTENTION;
    block->mixer.norm = gains(build, "input_layernorm", hidden);
    block->mixer.in = linear(build, ISB_MATRIX,
                             PARTS({"self_attn.q_proj", queries}, {"self_attn.k_proj", keys},
                                   {"self_attn.v_proj", keys}),
                             hidden, traits->qkv_bias);
    if (traits->qk_norm) {
        block->mixer.query_norm = gains(build, "self_attn.q_norm", network->heads.width);
        block->mixer.key_norm = gains(build, "self_attn.k_norm", network->heads.width);
    }
    block->mixer.out = linear(build, ISB_MATRIX, PARTS({"self_attn.o_proj", hidden}), queries,
                              traits->output_bias);
}

static void describe_mlp(builder *build, int32_t hidden, bool bias, isb_block *block)
{
    int32_t width =
        isb_config_count(build->config, "intermediate_size", ISB_REQUIRED, ISB_MAX_SIZE);
    block->feed_forward.kind = ISB_GATED_MLP;
    block->feed_forward.norm = gains(build, "post_attention_layernorm", hidden);
    block->feed_forward.in =
        linear(build, ISB_GATED_MATRIX, PARTS({"mlp.gate_proj", width}, {"mlp.up_proj", width}),
               hidden, bias);
    block->feed_forward.out =
        linear(build, ISB_MATRIX, PARTS({"mlp.down_proj", hidden}), width, bias);
}

/* A tied checkpoint may hold either name, or both. If the two differ, transformers unties them. */
static void describe_vocabulary(builder *build, isb_network *network,
                                const isb_checkpoint *checkpoint)
{
    const isb_config *config = build->config;
    const isb_tensor *in =
        checkpoint ? isb_checkpoint_find(checkpoint, "model.embed_tokens.weight") : NULL;
    const isb_tensor *out = checkpoint ? isb_checkpoint_find(checkpoint, "lm_head.weight") : NULL;
    bool tied = isb_config_flag(config, "tie_word_embeddings", false);
    if (tied && in && out && !isb_config_failed(config))
        (void)isb_tensor_equal(in, out, &tied, config->fault);

    const char *name = tied && out && !in ? "lm_head" : "model.embed_tokens";
    int32_t vocab = network->vocab_size;
    int32_t hidden = network->hidden_size;
    network->embeddings = linear(build, ISB_MATRIX, PARTS({name, vocab}), hidden, false).matrix;
    network->head =
        tied ? network->embeddings
             : linear(build, ISB_MATRIX, PARTS({"lm_head", vocab}), hidden, false).matrix;
}

void isb_dense_describe(isb_network *network, const isb_config *config,
                        const isb_checkpoint *checkpoint, const isb_dense_traits *traits)
{
    isb_config_only(config, "hidden_act", "\"silu\"");
    isb_config_only(config, "is_causal", "true");
    isb_config_only(config, "use_sliding_window", "false");
    isb_config_only(config, "layer_types", "\"full_attention\"");
    isb_config_refuse(config, "dual_chunk_attention_config");
    isb_config_refuse(config, "attention_chunk_size");
    isb_config_refuse(config, "per_layer_config");

    network->vocab_size = isb_config_count(config, "vocab_size", ISB_REQUIRED, ISB_MAX_VOCAB);
    network->hidden_size = isb_config_count(config, "hidden_size", ISB_REQUIRED, ISB_MAX_SIZE);
    network->norm_epsilon = (float)isb_config_number(config, "rms_norm_eps", 1e-6, 0, 1);
    network->heads = read_heads(config, network->hidden_size, traits->default_head_width);
    network->context_tokens = isb_config_count(config, "max_position_embeddings",
                                               traits->default_context, ISB_MAX_CONTEXT);
    isb_frequencies_read(config, network->heads.width, &network->context_tokens,
                         &network->frequencies);

    builder build = {&network->weights, config, ""};
    describe_vocabulary(&build, network, checkpoint);
    network->final_norm = gains(&build, "model.norm", network->hidden_size);

    int32_t n_blocks = isb_config_count(config, "num_hidden_layers", ISB_REQUIRED, ISB_MAX_BLOCKS);
    network->blocks = calloc((size_t)n_blocks, sizeof *network->blocks);
    if (!network->blocks) {
        isb_config_fail(config, ISB_NO_MEMORY, "out of memory");
        return;
    }
    network->n_blocks = n_blocks;
    for (int32_t i = 0; i < n_blocks; i++) {
        (void)snprintf(build.prefix, sizeof build.prefix, "model.layers.%d.", i);
        describe_attention(&build, network, traits, &network->blocks[i]);
        describe_mlp(&build, network->hidden_size, traits->mlp_bias, &network->blocks[i]);
    }
}
