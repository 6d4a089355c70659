#include "engine/drafts/lookup.h"

#include "base/memory.h"
#include "engine/drafts/average.h"

#include <stdlib.h>
#include <string.h>

enum {
    NONE = -1,
    LONGEST_MATCH = 32,
    SETTLED_MATCH = 8, /* no better source is looked for */
    MAX_CANDIDATES = 12,
    FIRST_ROOM = 256,
};

/* Entries are indexed by their last three tokens, and by their last one. */
static const int32_t key_tokens[] = {3, 1};
#define N_KEYS ISB_COUNT(key_tokens)

/* How often the next token follows a match of at least this length, until a corpus knows better. */
static const struct {
    int32_t n_matched;
    float chance;
} usual_odds[] = {{1, 0.12F}, {2, 0.3F},  {3, 0.45F},  {4, 0.55F},
                  {5, 0.65F}, {7, 0.75F}, {10, 0.85F}, {20, 0.92F}};
#define USUAL_ODDS_WEIGHT 4
#define ODDS_KEPT 0.97F

/* A token in a text. Completions branch off from the prompt's last. */
typedef struct entry {
    int32_t token;
    int32_t before, after;
    int32_t older[N_KEYS]; /* the next in its bucket */
} entry;

typedef struct isb_corpus {
    size_t n_holders;
    bool lacks_memory;
    entry *entries; /* the prompt's come first */
    int32_t n_entries, room;
    int32_t *buckets; /* [N_KEYS][room], newest first. Only entries with an `after` are in them */
    isb_average odds[ISB_COUNT(usual_odds)];
} corpus;

void isb_lookup_init(isb_lookup *lookup, const isb_lookup *sibling)
{
    *lookup = (isb_lookup){sibling ? sibling->corpus : calloc(1, sizeof(corpus)), .last = NONE};
    if (lookup->corpus)
        lookup->corpus->n_holders++;
}

void isb_lookup_release(isb_lookup *lookup)
{
    corpus *texts = lookup->corpus;
    if (!texts || --texts->n_holders > 0)
        return;
    free(texts->entries);
    free(texts->buckets);
    free(texts);
}

static int32_t *bucket_of(const corpus *texts, size_t key, int32_t at)
{
    uint64_t hash = 0;
    for (int32_t i = 0; i < key_tokens[key] && at != NONE; i++, at = texts->entries[at].before)
        hash = (hash + (uint64_t)texts->entries[at].token + 1) * 0x9E3779B97F4A7C15U;
    size_t room = (size_t)texts->room;
    return &texts->buckets[key * room + (hash >> 32 & (room - 1))];
}

static void index_entry(corpus *texts, int32_t at)
{
    for (size_t key = 0; key < N_KEYS; key++) {
        int32_t *bucket = bucket_of(texts, key, at);
        texts->entries[at].older[key] = *bucket;
        *bucket = at;
    }
}

static bool make_room(corpus *texts, size_t n_more)
{
    size_t room = (size_t)ISB_MAX(texts->room, FIRST_ROOM);
    while (room < (size_t)texts->n_entries + n_more)
        room *= 2;
    if (texts->lacks_memory || room == (size_t)texts->room)
        return !texts->lacks_memory;
    entry *entries = room <= INT32_MAX ? realloc(texts->entries, room * sizeof *entries) : NULL;
    texts->entries = entries ? entries : texts->entries;
    free(texts->buckets);
    texts->buckets = entries ? malloc(N_KEYS * room * sizeof *texts->buckets) : NULL;
    texts->lacks_memory = !texts->buckets;
    if (texts->lacks_memory)
        return false;
    texts->room = (int32_t)room;
    memset(texts->buckets, 0xFF, N_KEYS * room * sizeof *texts->buckets);
    for (int32_t at = 0; at < texts->n_entries; at++)
        if (entries[at].after != NONE)
            index_entry(texts, at);
    return true;
}

static int32_t append(corpus *texts, int32_t before, int32_t token)
{
    int32_t at = texts->n_entries++;
    texts->entries[at] = (entry){token, before, .after = NONE};
    if (before != NONE && texts->entries[before].after == NONE) {
        texts->entries[before].after = at;
        index_entry(texts, before);
    }
    return at;
}

static int32_t count_matched(const entry *entries, int32_t a, int32_t b)
{
    int32_t n = 0;
    for (; n < LONGEST_MATCH && a != NONE && b != NONE && entries[a].token == entries[b].token; n++)
        a = entries[a].before, b = entries[b].before;
    return n;
}

/* Of equal matches the present source stays, and otherwise the newest wins. */
static void search(isb_lookup *lookup)
{
    const corpus *texts = lookup->corpus;
    for (size_t key = 0; key < N_KEYS && (key == 0 || lookup->n_matched < key_tokens[0]); key++) {
        int32_t at = *bucket_of(texts, key, lookup->last);
        for (int32_t i = 0; i < MAX_CANDIDATES && at != NONE; i++) {
            int32_t n_matched = count_matched(texts->entries, at, lookup->last);
            if (n_matched > lookup->n_matched) {
                lookup->source = at;
                lookup->n_matched = n_matched;
            }
            at = texts->entries[at].older[key];
        }
    }
}

static size_t odds_index(int32_t n_matched)
{
    size_t index = ISB_COUNT(usual_odds) - 1;
    while (usual_odds[index].n_matched > n_matched)
        index--;
    return index;
}

static void take(isb_lookup *lookup, int32_t token)
{
    corpus *texts = lookup->corpus;
    lookup->last = append(texts, lookup->last, token);
    if (lookup->n_matched == 0)
        return;
    lookup->source = texts->entries[lookup->source].after;
    const entry *expected = &texts->entries[lookup->source];
    bool is_right = expected->token == token;
    isb_average_add(&texts->odds[odds_index(lookup->n_matched)], ODDS_KEPT, is_right, 1);
    lookup->n_matched = is_right && expected->after != NONE ? lookup->n_matched + 1 : 0;
}

void isb_lookup_follow(isb_lookup *lookup, isb_token_list text, int32_t n_prompt_tokens)
{
    corpus *texts = lookup->corpus;
    if (!texts)
        return;
    if (lookup->n_taken == 0 && texts->n_entries > 0) {
        lookup->n_taken = n_prompt_tokens;
        lookup->last = n_prompt_tokens - 1;
    }
    if (!make_room(texts, text.n_ids - (size_t)lookup->n_taken)) {
        lookup->n_matched = 0;
        return;
    }
    while ((size_t)lookup->n_taken < text.n_ids) {
        take(lookup, text.ids[lookup->n_taken++]);
        bool is_recent = text.n_ids - (size_t)lookup->n_taken <= ISB_MAX_DRAFTS;
        if (is_recent && lookup->n_taken > n_prompt_tokens && lookup->n_matched < SETTLED_MATCH)
            search(lookup);
    }
}

void isb_lookup_draft(const isb_lookup *lookup, int32_t n_most, float least_chance, isb_drafts *out)
{
    const corpus *texts = lookup->corpus;
    float chance = 1;
    int32_t at = lookup->source;
    for (out->n_tokens = 0; lookup->n_matched > 0 && out->n_tokens < n_most; out->n_tokens++) {
        /* A text that has reached its own end is a loop, and goes round again. */
        at = texts->entries[at == lookup->last ? lookup->source : at].after;
        size_t index = odds_index(lookup->n_matched + out->n_tokens);
        chance *= isb_average_of(texts->odds[index], usual_odds[index].chance, USUAL_ODDS_WEIGHT);
        if (at == NONE || chance < least_chance)
            return;
        out->tokens[out->n_tokens] = texts->entries[at].token;
        out->chances[out->n_tokens] = chance;
    }
}
