/* verify: each request alone, then under every variation that must not change a bit. */
#include "app/base/terminal.h"
#include "app/cli/commands.h"
#include "app/cli/trial.h"
#include "app/jobs/input.h"
#include "app/jobs/loaded.h"
#include "app/jobs/openai_batch.h"
#include "requests/rule.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    NEW_TOKENS = 8,       /* for built-in prompts */
    USER_NEW_TOKENS = 16, /* for the user's, unless they say */
    BRIEF_NEW_TOKENS = 3,
    BRIEF_PROMPT_TOKENS = 8,
    GPU_LONG_PROMPT_TOKENS = 2500,
    CPU_LONG_PROMPT_TOKENS = 150,
    /* These end inside a block of keys, after a whole segment or two. */
    GPU_SHARED_PROMPT_TOKENS = 1275,
    CPU_SHARED_PROMPT_TOKENS = 265,
    SHARING_SAMPLES = 8,
    SNAPSHOT_TOKENS = 64, /* the shortest prefix whose state the engine keeps */
    RECURRENT_BATCH = 8,  /* each sequence holds a state, which can be 190 MB */
};

typedef enum schedule {
    AT_ONCE,
    REVERSED,
    STAGGERED,
    WITH_CANCELLED,
    WITH_FAILING,
    CROWDED,    /* more sequences start than the cache lets finish */
    OUSTED,     /* likewise, and the one that gives way shares its start with another */
    SCORED,     /* each completion is scored instead of generated */
    TWICE,      /* on one engine, the second time in reverse */
    PAIRED,     /* each is followed by its copy, which one snapshot is enough to serve */
    GROUPED,    /* in groups that take turns at two places, each request under two salts */
    SHARING,    /* copies of the last request, each a step behind the one before */
    SHORT_ONLY, /* for a step per token */
    BRIEF,      /* for the scalar kernels */
} schedule;

/* What must have happened, for a variation to prove anything. */
typedef enum evidence {
    STEPS,
    PAGE_CROSSINGS,
    MIXED_STEPS,
    LATE_ARRIVALS,
    CANCELLATIONS,
    FAILURES,
    PADDING,
    PROMPT_CUTS,
    PREFIX_HITS,
    PREEMPTIONS,
    RESUMPTIONS, /* a sequence was preempted, and went on from the prefix cache */
    GRAPH_REPLAYS,
    SLOT_REUSES,
    CHUNK_CROSSINGS,
    OVERTAKINGS,
    SHARED_KEYS,
    RIGHT_DRAFTS,
    WRONG_DRAFTS,
    MODEL_DRAFTS,
} evidence;

typedef struct variation {
    const char *title;
    schedule plan;
    evidence proof;
    bool reports_prompt; /* compares the prompt's positions too */
    isb_engine_options engine;
} variation;

static const variation variations[] = {
    {"in reverse, three at a time", REVERSED, STEPS, false, {.max_batch = 3}},
    {"late arrivals", STAGGERED, LATE_ARRIVALS, false, {0}},
    {"cancelled neighbours", WITH_CANCELLED, CANCELLATIONS, false, {0}},
    {"failing neighbours", WITH_FAILING, FAILURES, false, {0}},
    {"padded to 48, with NaN", AT_ONCE, PADDING, true, {.pad_to = 48, .poison = true}},
    {"prompts cut every 23 tokens", AT_ONCE, PROMPT_CUTS, true, {.max_step_tokens = 23}},
    {"prefill mixed with decode", STAGGERED, MIXED_STEPS, false, {.max_step_tokens = 67}},
    {"token by token", SHORT_ONLY, PROMPT_CUTS, true, {.max_step_tokens = 1}},
    {"scored, not generated", SCORED, STEPS, true, {0}},
    {"prefix cache", TWICE, PREFIX_HITS, false, {0}},
    {"scores from the prefix cache", TWICE, PREFIX_HITS, true, {0}},
    {"preempted, pages reused", CROWDED, PREEMPTIONS, false, {.poison = true}},
    {"preempted, with prefix cache", OUSTED, RESUMPTIONS, false, {.poison = true}},
    {"groups and cache salts",
     GROUPED,
     OVERTAKINGS,
     false,
     {.max_batch = 2, .max_step_tokens = 67}},
    {"after other work", TWICE, STEPS, false, {0}},
    {"right drafts", STAGGERED, RIGHT_DRAFTS, false, {.poison = true}},
    {"right and wrong drafts", STAGGERED, WRONG_DRAFTS, false, {.poison = true}},
};

/* With one sequence at a time, a prompt is cut at the multiples of max_step_tokens. */
static const variation recurrent_variations[] = {
    {"state slots reused, with NaN",
     REVERSED,
     SLOT_REUSES,
     false,
     {.max_batch = 2, .poison = true}},
    {"cut inside scan chunks",
     AT_ONCE,
     PROMPT_CUTS,
     true,
     {.max_batch = 1, .max_step_tokens = SCAN_CHUNK_TOKENS + 13}},
    {"cut between scan chunks",
     AT_ONCE,
     PROMPT_CUTS,
     true,
     {.max_batch = 1, .max_step_tokens = SCAN_CHUNK_TOKENS}},
    {"decoded across scan chunks", SHORT_ONLY, CHUNK_CROSSINGS, false, {0}},
};

typedef struct verifier {
    const options *flags;
    loaded_model loaded;
    isb_engine_stats limits; /* of an engine with the user's flags */
    bool on_gpu, is_recurrent;
    probe *probes; /* the first is one token short of a page; the second can be cached */
    size_t n_probes;
    size_t longest_tokens, total_tokens; /* in whole pages */
    int32_t *filler_ids;                 /* [longest_tokens] */
    entrant *entrants;
    size_t n_entrants;
    uint64_t n_positions;
    isb_error verdict; /* the first thing wrong */
} verifier;

static probe *add_probe(verifier *job, json_t *object, const char *name, isb_error *err)
{
    probe *grown = realloc(job->probes, (job->n_probes + 1) * sizeof *grown);
    if (!grown) {
        set_failure(err, "out of memory");
        return NULL;
    }
    job->probes = grown;
    probe *added = &grown[job->n_probes++];
    *added = (probe){0};
    if (!object || !parse_any_request(&job->loaded.requests, object, &added->parsed, err)) {
        set_failure(err, "%s: %s", name, err->message);
        return NULL;
    }
    added->request = added->parsed.request;
    added->request.processed_logprobs = false; /* scoring must be able to give the same */
    if (!json_object_get(added->parsed.settings, "max_tokens"))
        added->request.max_tokens = added->request.min_tokens > USER_NEW_TOKENS
                                        ? added->request.min_tokens
                                        : USER_NEW_TOKENS;
    if (!json_object_get(added->parsed.settings, "seed"))
        added->request.seed = (int64_t)job->n_probes;
    return added;
}

static void name_probe(probe *subject, const char *name)
{
    snprintf(subject->name, sizeof subject->name, "%.40s (%zu tokens, %s)", name,
             subject->request.n_prompt_tokens,
             subject->request.temperature == 0 ? "greedy" : "seeded");
}

/* Among so few tokens, each of these rules soon changes a choice. */
static void add_bans(isb_request *request)
{
    static const int32_t ids[] = {0, 1, 2, 3, 3};
    static const isb_token_list words[] = {{ids + 1, 2}, {ids + 3, 2}};
    request->allowed_token_ids = request->stop_token_ids = ids;
    request->n_allowed_token_ids = COUNT(ids);
    request->n_stop_token_ids = 1;
    request->min_tokens = request->max_tokens;
    request->bad_words = words;
    request->n_bad_words = COUNT(words);
}

/* What it allows changes with each character, and it may end anywhere. */
static bool add_rule(const verifier *job, probe *subject, isb_error *err)
{
    if (!job->loaded.requests.tokenizer)
        return true;
    json_t *format = json_pack("{ssss}", "type", "regex", "pattern", "([ -m][ n-~])*[ -m]?");
    bool ok = set_rule(&job->loaded.requests, &subject->parsed, format, err);
    subject->request.rule = subject->parsed.rule;
    json_decref(format);
    return ok;
}

static bool add_built_in(verifier *job, size_t n_tokens, bool is_greedy, isb_error *err)
{
    int32_t context = job->loaded.info->context_tokens;
    if (context > NEW_TOKENS && n_tokens > (size_t)(context - NEW_TOKENS))
        n_tokens = (size_t)(context - NEW_TOKENS);
    json_t *ids = json_array();
    for (size_t i = 0; i < n_tokens; i++)
        json_array_append_new(ids, json_integer(0));
    json_t *object =
        json_pack("{sosisbs[]s[]sfsfsisi}", "prompt_token_ids", ids, "max_tokens", NEW_TOKENS,
                  "ignore_eos", true, "stop", "stop_token_ids", "temperature",
                  is_greedy ? 0.0 : 0.9, "top_p", 0.95, "top_k", 0, "min_tokens", 0);
    object = put(object, "response_format", json_pack("{ss}", "type", "text"));
    if (!object)
        return fail_memory(err);
    probe *added = add_probe(job, object, "built-in prompt", err);
    json_decref(object);
    if (!added)
        return false;
    make_up_prompt(&job->loaded, job->n_probes, added->parsed.token_ids,
                   added->request.n_prompt_tokens);
    name_probe(added, "built-in prompt");
    return true;
}

/* Each request runs greedy and seeded. */
static bool add_twins(verifier *job, const input_request *line, isb_error *err)
{
    for (int is_greedy = 0; is_greedy < 2; is_greedy++) {
        probe *added = add_probe(job, line->object, line->place, err);
        if (!added)
            return false;
        float given = added->request.temperature;
        added->request.temperature = is_greedy ? 0 : given > 0 ? given : 1;
        name_probe(added, line->place);
    }
    return true;
}

static bool add_from_input(verifier *job, input *source, isb_error *err)
{
    for (input_event event = INPUT_NOT_YET; event != INPUT_END;) {
        input_request line;
        event = next_request(source, true, &line, err);
        bool ok = event != INPUT_BROKEN && (event != INPUT_REQUEST || add_twins(job, &line, err));
        release_input_request(&line);
        if (!ok)
            return false;
        if (interruption())
            return fail(err, "interrupted");
    }
    return true;
}

/* The first three keep every variation meaningful, whatever the user's prompts are. */
static bool gather_probes(verifier *job, input *source, isb_error *err)
{
    size_t page = (size_t)job->limits.page_tokens;
    size_t longest = job->on_gpu ? GPU_LONG_PROMPT_TOKENS : CPU_LONG_PROMPT_TOKENS;
    if (longest + 2 * page > (size_t)job->limits.cache_tokens)
        longest = (size_t)job->limits.cache_tokens / 2 + 3;
    size_t cached = job->is_recurrent && page < SNAPSHOT_TOKENS ? SNAPSHOT_TOKENS : page;
    const size_t lengths[] = {page - 1, cached + 9, 5, 1, page, longest, longest / 3, 2};
    bool has_own = job->flags->job.input || job->flags->job.prompts.n;
    for (size_t i = 0; i < (has_own ? 3 : COUNT(lengths)); i++)
        if (!add_built_in(job, lengths[i], i % 2, err))
            return false;
    add_bans(&job->probes[2].request);
    /* The last serves one variation only. */
    size_t shared = job->on_gpu ? GPU_SHARED_PROMPT_TOKENS : CPU_SHARED_PROMPT_TOKENS;
    if (shared + 2 * page > (size_t)job->limits.cache_tokens)
        shared = lengths[1];
    if (!add_rule(job, &job->probes[1], err) || !add_from_input(job, source, err) ||
        !add_built_in(job, job->loaded.info->cache_bytes_per_token ? shared : 1, false, err))
        return false;

    for (size_t i = 0; i < job->n_probes; i++) {
        const isb_request *request = &job->probes[i].request;
        size_t n_tokens = request->n_prompt_tokens + (size_t)request->max_tokens;
        if (n_tokens > (size_t)job->loaded.info->context_tokens)
            n_tokens = (size_t)job->loaded.info->context_tokens;
        n_tokens = (n_tokens + page - 1) / page * page;
        job->total_tokens += n_tokens;
        if (n_tokens > job->longest_tokens && i + 1 < job->n_probes)
            job->longest_tokens = n_tokens;
    }
    job->filler_ids = calloc(job->longest_tokens + 1, sizeof *job->filler_ids);
    job->entrants =
        calloc(2 * job->n_probes + job->longest_tokens / page + SHARING_SAMPLES, sizeof(entrant));
    return (job->filler_ids && job->entrants) || fail_memory(err);
}

static entrant *enter(verifier *job, size_t index, part role, bool reports_prompt)
{
    entrant *entry = &job->entrants[job->n_entrants++];
    *entry = (entrant){&job->probes[index], role, job->probes[index].request, 0, false};
    entry->request.score_from = reports_prompt;
    return entry;
}

/* One is refused at the door. The other outgrows the cache while it decodes. */
static void enter_failing(verifier *job)
{
    static const int32_t out_of_range = -1;
    isb_request *refused = &enter(job, 0, DOOMED, false)->request;
    refused->prompt = &out_of_range;
    refused->n_prompt_tokens = 1;
    isb_request *growing = &enter(job, 0, DOOMED, false)->request;
    growing->prompt = job->filler_ids;
    growing->n_prompt_tokens = job->longest_tokens - 2;
}

/* No more pages than there may be sequences to fill them. */
static size_t crowded_tokens(const verifier *job)
{
    size_t fillable = RECURRENT_BATCH * (size_t)job->limits.page_tokens;
    return job->is_recurrent && fillable < job->longest_tokens ? fillable : job->longest_tokens;
}

/* The first prompt's page, the second's pages, and one in which its copy ends. When the first
 * needs another, the copy gives way. */
static size_t ousting_tokens(const verifier *job)
{
    size_t page = (size_t)job->limits.page_tokens;
    return (job->probes[1].request.n_prompt_tokens / page + 3) * page;
}

static void enter_probe(verifier *job, const variation *chosen, size_t index, uint64_t turn)
{
    const probe *subject = &job->probes[index];
    size_t n_prompt_tokens = subject->request.n_prompt_tokens;
    if ((chosen->plan == SHARING) != (index + 1 == job->n_probes) ||
        (chosen->plan == BRIEF && n_prompt_tokens > BRIEF_PROMPT_TOKENS) ||
        (chosen->plan == CROWDED && subject->n_tokens > crowded_tokens(job)) ||
        (chosen->plan == OUSTED && subject->n_tokens > ousting_tokens(job)) ||
        (chosen->plan == SHORT_ONLY && n_prompt_tokens > 2 * (size_t)job->limits.page_tokens))
        return;
    if (chosen->plan == WITH_CANCELLED && index % 2 == 0)
        enter(job, index, CANCELLED, false);
    if (chosen->plan == PAIRED || (chosen->plan == OUSTED && index == 1))
        enter(job, index, COMPARED, chosen->reports_prompt);
    if (chosen->plan == GROUPED)
        enter(job, index, COMPARED, false)->request.cache_salt = (isb_string){"salt", 4};
    if (chosen->plan == WITH_FAILING && index == 2)
        enter_failing(job);
    entrant *entry = enter(job, index, COMPARED, chosen->reports_prompt);
    for (uint64_t step = 1; chosen->plan == SHARING && step < SHARING_SAMPLES; step++)
        enter(job, index, COMPARED, false)->arrival_step = step;
    if (chosen->plan == GROUPED)
        entry->request.group = 1 + index % 2;
    if (chosen->plan == STAGGERED)
        entry->arrival_step = 2 * turn;
    if (chosen->plan == BRIEF && entry->request.max_tokens > BRIEF_NEW_TOKENS) {
        entry->role = SHORTENED;
        entry->request.max_tokens = BRIEF_NEW_TOKENS;
        if (entry->request.min_tokens > BRIEF_NEW_TOKENS)
            entry->request.min_tokens = BRIEF_NEW_TOKENS;
    }
    size_t n_generated = subject->n_tokens - n_prompt_tokens;
    if (chosen->proof == RIGHT_DRAFTS)
        entry->request.drafts = (isb_token_list){subject->token_ids + n_prompt_tokens, n_generated};
    if (chosen->proof == WRONG_DRAFTS)
        entry->request.drafts =
            (isb_token_list){subject->spoilt_ids + n_prompt_tokens, n_generated};
    if (chosen->plan == SCORED) {
        entry->request.prompt = subject->token_ids;
        entry->request.n_prompt_tokens = subject->n_tokens;
        entry->request.max_tokens = 0;
    }
}

static bool run_round(verifier *job, isb_engine *engine, const variation *chosen, bool reversed,
                      trial_outcome *outcome, isb_error *err)
{
    job->n_entrants = 0;
    /* These fill every page, and each soon needs a second. */
    size_t n_pages = crowded_tokens(job) / (size_t)job->limits.page_tokens;
    for (size_t i = 0; chosen->plan == CROWDED && i < n_pages; i++)
        enter(job, 0, COMPARED, false);
    for (size_t turn = 0; turn < job->n_probes; turn++)
        enter_probe(job, chosen, reversed ? job->n_probes - 1 - turn : turn, turn);
    return run_trial(engine, chosen->title, job->entrants, job->n_entrants, outcome, err);
}

static void print_row(verifier *job, const variation *chosen, const trial_outcome *outcome,
                      const isb_engine_stats *stats)
{
    uint64_t n_slots = (uint64_t)stats->state_slots;
    uint64_t n_reuses = outcome->n_sequences > n_slots ? outcome->n_sequences - n_slots : 0;
    /* Only a sequence that was preempted starts a second time. */
    uint64_t n_resumed = stats->n_prefix_hit_tokens - outcome->n_cached_tokens;
    const struct {
        const char *unit;
        uint64_t count;
    } proofs[] = {
        [STEPS] = {"steps", stats->n_steps},
        [PAGE_CROSSINGS] = {"page crossings", stats->n_page_crossings},
        [MIXED_STEPS] = {"mixed steps", stats->n_mixed_steps},
        [LATE_ARRIVALS] = {"late arrivals", outcome->n_late},
        [CANCELLATIONS] = {"cancelled", outcome->n_cancelled},
        [FAILURES] = {"failed", outcome->n_failed},
        [PADDING] = {"padding tokens", stats->n_padding_tokens},
        [PROMPT_CUTS] = {"prompt cuts", stats->n_prompt_cuts},
        [PREFIX_HITS] = {"cached tokens", stats->n_prefix_hit_tokens},
        [PREEMPTIONS] = {"preemptions", stats->n_preemptions},
        [RESUMPTIONS] = {"tokens resumed", n_resumed},
        [GRAPH_REPLAYS] = {"graph replays", stats->n_graph_replays},
        [SLOT_REUSES] = {"slots reused", n_reuses},
        [CHUNK_CROSSINGS] = {"chunk crossings", outcome->n_chunk_crossings},
        [OVERTAKINGS] = {"overtakings", outcome->n_overtakings},
        [SHARED_KEYS] = {"shared keys", stats->n_shared_keys},
        [RIGHT_DRAFTS] = {"drafts accepted", stats->n_accepted_tokens},
        [WRONG_DRAFTS] = {"drafts rejected", stats->n_drafted_tokens - stats->n_accepted_tokens},
        [MODEL_DRAFTS] = {"drafts checked", stats->n_drafted_tokens},
    };
    /* Some shapes never attend together, such as those with very many heads to a KV head. */
    evidence proof =
        chosen->proof == SHARED_KEYS && stats->n_shared_keys == 0 ? PREFIX_HITS : chosen->proof;
    const char *unit = proofs[proof].unit;
    uint64_t count = outcome->n_positions ? proofs[proof].count : 0;
    clear_progress();
    printf("%-30s %9" PRIu64 " %9" PRIu64 " %6" PRIu64 " %-15s %s\n", chosen->title,
           outcome->n_sequences, outcome->n_positions, count, unit,
           outcome->n_mismatches ? "DIFFERENT"
           : count               ? "same"
                                 : "NOT EXERCISED");
    if (outcome->n_mismatches)
        printf("    %s\n", outcome->first_mismatch.message);
    fflush(stdout);

    job->n_positions += outcome->n_positions;
    if (job->verdict.status == ISB_OK && outcome->n_mismatches)
        set_failure(&job->verdict, "%s: %s", chosen->title, outcome->first_mismatch.message);
    else if (job->verdict.status == ISB_OK && count == 0)
        set_failure(&job->verdict, "%s: there were no %s, so this shows nothing", chosen->title,
                    unit);
}

static bool create_engine(const verifier *job, isb_engine_options settings, isb_engine **engine,
                          isb_error *err)
{
    settings.size = sizeof settings;
    if (!settings.threads)
        settings.threads = job->flags->job.engine.threads;
    if (!settings.max_batch && job->is_recurrent)
        settings.max_batch = RECURRENT_BATCH;
    if (!settings.cache_tokens && (int64_t)job->total_tokens < job->limits.cache_tokens / 2)
        settings.cache_tokens = 2 * (int64_t)job->total_tokens;
    return isb_engine_create(job->loaded.model, &settings, engine, err) == ISB_OK;
}

static bool run_variation(verifier *job, variation chosen, isb_error *err)
{
    /* Elsewhere the prefix cache would only hide work, or fill memory with snapshots. */
    if (chosen.engine.size == 0 || job->is_recurrent)
        chosen.engine.no_prefix_cache = chosen.proof != PREFIX_HITS &&
                                        chosen.proof != RESUMPTIONS && chosen.plan != SHARING &&
                                        (chosen.plan != GROUPED || job->is_recurrent);
    /* Drafts that come and go with the clock would do the same to the evidence. */
    if (chosen.engine.size == 0)
        chosen.engine.speculate =
            chosen.proof >= RIGHT_DRAFTS ? ISB_SPECULATE_ALWAYS : ISB_SPECULATE_OFF;
    if (chosen.proof == MODEL_DRAFTS)
        chosen.engine.draft_model = job->loaded.draft_model;
    if (chosen.proof == PREFIX_HITS && job->is_recurrent)
        chosen.plan = PAIRED;
    if (chosen.plan == CROWDED)
        chosen.engine.cache_tokens = (int64_t)crowded_tokens(job);
    if (chosen.plan == OUSTED)
        chosen.engine.cache_tokens = (int64_t)ousting_tokens(job);
    if (chosen.plan == WITH_FAILING || chosen.plan == PAIRED)
        chosen.engine.cache_tokens = (int64_t)job->longest_tokens;
    isb_engine *engine = NULL;
    trial_outcome outcome = {0};
    bool ok = create_engine(job, chosen.engine, &engine, err) &&
              run_round(job, engine, &chosen, chosen.plan == REVERSED, &outcome, err) &&
              (chosen.plan != TWICE || run_round(job, engine, &chosen, true, &outcome, err));
    if (ok)
        print_row(job, &chosen, &outcome, isb_engine_describe(engine));
    isb_engine_destroy(engine);
    return ok;
}

/* Each on an engine that has never run anything else. */
static bool record_alone(verifier *job, isb_error *err)
{
    isb_engine_options alone = {
        .max_batch = 1, .no_prefix_cache = true, .speculate = ISB_SPECULATE_OFF};
    bool ok = true;
    for (size_t i = 0; ok && i < job->n_probes; i++) {
        isb_engine *engine = NULL;
        job->n_entrants = 0;
        ok = create_engine(job, alone, &engine, err) &&
             run_trial(engine, job->probes[i].name, enter(job, i, RECORDED, true), 1,
                       &(trial_outcome){0}, err);
        isb_engine_destroy(engine);
    }
    return ok;
}

static bool change_isa(verifier *job, const char *isa, isb_error *err)
{
    bool ok = reload_model(&job->loaded, &job->flags->job, isa, err);
    for (probe *subject = job->probes; ok && subject < job->probes + job->n_probes; subject++) {
        ok = renew_rule(&job->loaded.requests, &subject->parsed, err);
        subject->request.rule = subject->parsed.rule;
    }
    return ok;
}

static bool vary_cpu(verifier *job, isb_error *err)
{
    char title[64];
    const int32_t counts[] = {1, job->limits.threads + 1};
    for (size_t i = 0; i < COUNT(counts); i++) {
        snprintf(title, sizeof title, "threads: %d", counts[i]);
        if (!run_variation(job, (variation){title, AT_ONCE, STEPS, false, {.threads = counts[i]}},
                           err))
            return false;
    }
    for (size_t i = 0; isb_cpu_isa(i); i++) {
        snprintf(title, sizeof title, "instruction set: %s", isb_cpu_isa(i));
        if (!change_isa(job, isb_cpu_isa(i), err) ||
            !run_variation(job, (variation){title, i ? AT_ONCE : BRIEF, STEPS, i > 0, {0}}, err))
            return false;
    }
    return true;
}

static bool vary_all(verifier *job, isb_error *err)
{
    clear_progress();
    print_model(&job->loaded, &job->flags->job);
    printf("%zu requests ran alone. Against those runs, the bits of all logits, tokens and\n"
           "log-probabilities are:\n\n%-30s %9s %9s %6s %-15s %s\n",
           job->n_probes, "variation", "sequences", "positions", "", "evidence", "bits");
    variation together = {"all together", AT_ONCE, PAGE_CROSSINGS, true, job->flags->job.engine};
    if (!run_variation(job, together, err))
        return false;
    for (size_t i = 0; i < COUNT(variations); i++)
        if (!run_variation(job, variations[i], err))
            return false;
    for (size_t i = 0; job->is_recurrent && i < COUNT(recurrent_variations); i++)
        if (!run_variation(job, recurrent_variations[i], err))
            return false;
    variation drafted = {
        "drafts of the draft model", STAGGERED, MODEL_DRAFTS, false, {.poison = true}};
    if (job->loaded.draft_model && !run_variation(job, drafted, err))
        return false;
    /* More threads would rather have a sequence each. */
    variation sharing = {
        "prompts read once for all", SHARING, SHARED_KEYS, false, {.threads = 1, .poison = true}};
    if (job->loaded.info->cache_bytes_per_token && !run_variation(job, sharing, err))
        return false;
    variation graphs = {"CUDA graphs", TWICE, GRAPH_REPLAYS, false, {.poison = true}};
    if (job->on_gpu ? !run_variation(job, graphs, err) : !vary_cpu(job, err))
        return false;
    if (job->verdict.status != ISB_OK)
        return fail(err, "%s", job->verdict.message);
    printf("\nPassed: all %" PRIu64 " positions have the bits they have alone.\n",
           job->n_positions);
    return true;
}

static bool read_limits(verifier *job, isb_error *err)
{
    isb_engine *engine = NULL;
    isb_engine_options settings = job->flags->job.engine;
    job->is_recurrent = job->loaded.info->state_bytes_per_sequence > 0;
    if (!settings.max_batch && job->is_recurrent)
        settings.max_batch = RECURRENT_BATCH;
    if (isb_engine_create(job->loaded.model, &settings, &engine, err) != ISB_OK)
        return false;
    job->limits = *isb_engine_describe(engine);
    job->on_gpu = strcmp(job->loaded.info->device, "cpu") != 0;
    isb_engine_destroy(engine);
    return true;
}

bool run_verify(const options *flags, isb_error *err)
{
    verifier job = {.flags = flags};
    input source;
    bool ok = open_input(&source, &flags->job, err) &&
              load_model(&job.loaded, &flags->job, &source, err) && read_limits(&job, err) &&
              gather_probes(&job, &source, err) && record_alone(&job, err) && vary_all(&job, err);
    for (size_t i = 0; i < job.n_probes; i++)
        release_probe(&job.probes[i]);
    free(job.probes);
    free(job.filler_ids);
    free(job.entrants);
    close_input(&source);
    unload_model(&job.loaded);
    return ok;
}
