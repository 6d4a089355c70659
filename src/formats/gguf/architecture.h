/* What llama.cpp's conversion does to a model of each architecture, as tables to undo it by. */
#ifndef ISB_FORMATS_GGUF_ARCHITECTURE_H
#define ISB_FORMATS_GGUF_ARCHITECTURE_H

#include "formats/gguf/gguf.h"

typedef enum isb_gguf_key_use {
    ISB_KEY_COPIED,
    ISB_KEY_REQUIRED,
    ISB_KEY_IF_NONZERO,
    ISB_KEY_ONLY, /* it must have one value */
} isb_gguf_key_use;

typedef struct isb_gguf_key {
    const char *name; /* after "ARCHITECTURE." */
    /* The config's key; for ISB_KEY_ONLY, that value in JSON. NULL if the key is read by code, or
     * changes nothing. */
    const char *ours;
    isb_gguf_key_use use;
} isb_gguf_key;

/* What was done to a tensor. */
enum {
    ISB_WAS_FLAT = 1 << 0,
    ISB_WAS_ONE_ROW = 1 << 1,
    ISB_WAS_TAPS = 1 << 2,             /* [channels][1][width] */
    ISB_PAIRS_ARE_NEIGHBOURS = 1 << 3, /* the rows of a head that RoPE turns together */
    /* The rows of value heads go by their place within a key head's group, and then by key head. */
    ISB_HEADS_ARE_TILED = 1 << 4,
    ISB_AFTER_KEYS = 1 << 5, /* with that: the rows of queries and keys come first */
    ISB_BECAME_DECAYS = 1 << 6,
    ISB_MAY_BE_OFFSET = 1 << 7, /* 1 was added, if the architecture says so */
    /* Two tensors, listed in this order, were one's even and odd rows, or for biases its values. */
    ISB_EVEN_HALF = 1 << 8,
    ISB_ODD_HALF = 1 << 9,
};

/* A * stands for "weight" or "bias", and a # for a block's number. */
typedef struct isb_gguf_name {
    const char *name;
    const char *ours; /* NULL: it is not a weight. Empty: it is refused */
    unsigned changes;
} isb_gguf_name;

/* A model on its way from GGUF's spelling to transformers'. Only the first fault is kept. */
typedef struct isb_gguf_model {
    const struct isb_gguf_architecture *architecture;
    const json_t *metadata;
    isb_checkpoint *checkpoint;
    json_t *config;
    isb_error fault;
} isb_gguf_model;

/* Each table ends with a NULL name, and the first entry that fits counts. */
typedef struct isb_gguf_architecture {
    const char *name;
    const char *config; /* a JSON object of what the file need not say */
    const isb_gguf_key *keys[3];
    const isb_gguf_name *names[3];
    void (*finish)(isb_gguf_model *model); /* adds what no table can say */
    bool offsets_norms;
    bool gates_queries; /* so attn_q has twice the rows */
    bool keeps_qkv_fused;
    bool interleaves_gates; /* as in isb_tensor_spelling */
} isb_gguf_architecture;

/* Ends with a NULL name. */
extern const isb_gguf_architecture isb_gguf_architectures[];

ISB_PRINTF(3) void isb_gguf_fail(isb_gguf_model *model, isb_status status, const char *format, ...);

/* The value of one of the architecture's keys, or NULL. */
json_t *isb_gguf_get(const isb_gguf_model *model, const char *key);
/* Of a key that must be an integer from 1 to 2^30. It gives 1 after a fault. */
json_int_t isb_gguf_count(isb_gguf_model *model, const char *key);
/* Takes over `value`. NULL means that memory has run out. */
void isb_gguf_set(isb_gguf_model *model, json_t *object, const char *key, json_t *value);

/* The steps of opening, in their order. */
void isb_gguf_unfuse_tensors(isb_gguf_model *model);
void isb_gguf_make_config(isb_gguf_model *model);
void isb_gguf_rename_tensors(isb_gguf_model *model);

/* For an architecture's `finish`. */
void isb_gguf_read_attention(isb_gguf_model *model);
/* A list of booleans, by block, becomes layer_types. */
void isb_gguf_read_layer_types(isb_gguf_model *model, const char *key, const char *if_true);
/* Makes rope_parameters that of the full layers, and adds that of the layers that slide. */
void isb_gguf_add_window_rotary(isb_gguf_model *model);

/* NULL if block `block` has no such tensor. */
const isb_tensor *isb_gguf_find(const isb_gguf_model *model, json_int_t block, const char *name);

#endif
