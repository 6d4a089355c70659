/* The published configs declare as many parameters as their checkpoints hold. */
#include "support/test.h"

#include "base/memory.h"
#include "model/families/families.h"

static void real_shapes_have_their_parameter_counts(void **state)
{
    (void)state;
    static const struct {
        uint64_t n_parameters;
        const char *config;
    } shapes[] = {
        /* Llama-3.1-8B */
        {8030261248,
         "{\"model_type\": \"llama\", \"vocab_size\": 128256, \"hidden_size\": 4096, "
         "\"intermediate_size\": 14336, \"num_hidden_layers\": 32, \"num_attention_heads\": 32, "
         "\"num_key_value_heads\": 8, \"tie_word_embeddings\": false}"},
        /* SmolLM2-135M */
        {134515008,
         "{\"model_type\": \"llama\", \"vocab_size\": 49152, \"hidden_size\": 576, "
         "\"intermediate_size\": 1536, \"num_hidden_layers\": 30, \"num_attention_heads\": 9, "
         "\"num_key_value_heads\": 3, \"tie_word_embeddings\": true}"},
        /* Qwen3-0.6B */
        {596049920,
         "{\"model_type\": \"qwen3\", \"vocab_size\": 151936, \"hidden_size\": 1024, "
         "\"intermediate_size\": 3072, \"num_hidden_layers\": 28, \"num_attention_heads\": 16, "
         "\"num_key_value_heads\": 8, \"tie_word_embeddings\": true, \"head_dim\": 128}"},
        /* mamba2-130m */
        {128989632, "{\"d_model\": 768, \"n_layer\": 24, \"vocab_size\": 50277, \"ssm_cfg\": "
                    "{\"layer\": \"Mamba2\"}, \"pad_vocab_size_multiple\": 16}"},
        /* mamba2-2.7b */
        {2702599680, "{\"d_model\": 2560, \"n_layer\": 64, \"vocab_size\": 50277, \"ssm_cfg\": "
                     "{\"layer\": \"Mamba2\"}, \"pad_vocab_size_multiple\": 16}"},
        /* Nemotron-Nano-12B-v2 */
        {12310001152,
         "{\"model_type\": \"nemotron_h\", \"vocab_size\": 131072, \"hidden_size\": 5120, "
         "\"intermediate_size\": 20480, \"num_hidden_layers\": 62, \"hybrid_override_pattern\": "
         "\"M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M*-M-M-M-M-\", "
         "\"num_attention_heads\": 40, \"num_key_value_heads\": 8, \"head_dim\": 128, "
         "\"mamba_num_heads\": 128, \"mamba_head_dim\": 80, \"tie_word_embeddings\": false}"},
        /* Qwen3-30B-A3B */
        {30532122624,
         "{\"model_type\": \"qwen3_moe\", \"vocab_size\": 151936, \"hidden_size\": 2048, "
         "\"num_hidden_layers\": 48, \"num_attention_heads\": 32, \"num_key_value_heads\": 4, "
         "\"head_dim\": 128, \"num_experts\": 128, \"num_experts_per_tok\": 8, "
         "\"moe_intermediate_size\": 768}"},
        /* Moonlight-16B-A3B */
        {15960110208,
         "{\"model_type\": \"deepseek_v3\", \"vocab_size\": 163840, \"hidden_size\": 2048, "
         "\"intermediate_size\": 11264, \"num_hidden_layers\": 27, \"num_attention_heads\": 16, "
         "\"q_lora_rank\": null, \"first_k_dense_replace\": 1, \"moe_intermediate_size\": 1408, "
         "\"n_routed_experts\": 64, \"n_shared_experts\": 2, \"num_experts_per_tok\": 6, "
         "\"n_group\": 1, \"topk_group\": 1}"},
        /* DeepSeek-V3 */
        {671026419200,
         "{\"model_type\": \"deepseek_v3\", \"vocab_size\": 129280, \"hidden_size\": 7168, "
         "\"intermediate_size\": 18432, \"num_hidden_layers\": 61, \"num_attention_heads\": 128, "
         "\"q_lora_rank\": 1536, \"moe_intermediate_size\": 2048, \"n_routed_experts\": 256, "
         "\"num_experts_per_tok\": 8}"},
        /* Ouro-1.4B */
        {1434652673,
         "{\"model_type\": \"ouro\", \"vocab_size\": 49152, \"hidden_size\": 2048, "
         "\"intermediate_size\": 5632, \"num_hidden_layers\": 24, \"num_attention_heads\": 16}"},
    };
    for (size_t i = 0; i < ISB_COUNT(shapes); i++) {
        isb_error fault = {ISB_OK, ""};
        isb_config config = {json_loads(shapes[i].config, 0, NULL), "shape", "config.json", &fault,
                             NULL};
        isb_network network = {0};
        isb_family_describe(&network, &config, NULL);
        assert_string_equal(fault.message, "");
        assert_int_equal(network.weights.n_parameters, shapes[i].n_parameters);
        isb_network_release(&network);
        json_decref(config.json);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(real_shapes_have_their_parameter_counts)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
