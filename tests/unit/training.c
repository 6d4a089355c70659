/* What engines do when their model's weights change or sleep. Results are compared with a fresh
 * load's in tests/python/test_rl.py. */
#include "support/engines.h"

#include "model/model.h"

static isb_model *model;
static int32_t prompt[200];
static outcome first, second;
static float gains[4096];
static int64_t hidden_size;
static const isb_named_tensor norm = {.size = sizeof norm,
                                      .name = "model.layers.0.input_layernorm.weight",
                                      .data = gains,
                                      .element = ISB_F32,
                                      .n_dims = 1,
                                      .dims = &hidden_size};

static int open_model(void **state)
{
    uint64_t stream = 7;
    random_tokens(&stream, prompt, 200);
    *state = model = open_random_model("llama", "bf16", NULL, NULL);
    hidden_size = model->network.hidden_size;
    for (int64_t i = 0; i < hidden_size; i++)
        gains[i] = 2;
    return 0;
}

static isb_status update_one(isb_named_tensor tensor, isb_error *err)
{
    return isb_model_update(model, (const isb_named_tensor *[]){&tensor}, 1, err);
}

static void an_update_fails_what_is_in_flight_and_drops_prefixes(void **state)
{
    (void)state;
    isb_engine *engine = create_engine(model, (isb_engine_options){0});
    isb_request request = plain_request(model, prompt, 200, 4);
    submit(engine, request, &first);
    step(engine);
    assert_int_equal(update_one(norm, NULL), ISB_OK);
    submit(engine, request, &second);
    drain(engine);
    isb_engine_destroy(engine);
    assert_int_equal(first.finish, ISB_FAILED);
    assert_non_null(strstr(first.error.message, "weights changed"));
    run_alone(model, request, &first);
    assert_same_outcome(&second, &first, 0);
}

static void bad_tensors_are_refused(void **state)
{
    (void)state;
    isb_named_tensor bad[] = {norm, norm, norm, norm, norm};
    bad[0].name = NULL;
    bad[1].data = NULL;
    bad[2].n_dims = 9;
    bad[3].element = (isb_element)3;
    bad[4].dims = (int64_t[]){-1};
    for (size_t i = 0; i < sizeof bad / sizeof *bad; i++)
        assert_refused(update_one(bad[i], &err), ISB_INVALID, "the new weights: ");
    assert_refused(isb_model_update(model, NULL, 1, &err), ISB_INVALID, "no name");
    assert_int_equal(model->n_changes, 0);
}

static void an_engine_from_before_a_sleep_takes_no_request(void **state)
{
    (void)state;
    isb_engine *engine = create_engine(model, (isb_engine_options){0});
    isb_engine *other = NULL;
    isb_request request = plain_request(model, prompt, 20, 4);
    run_alone(model, request, &second);
    submit(engine, request, &first);
    assert_int_equal(isb_model_sleep(model, NULL), ISB_OK);
    drain(engine);
    assert_int_equal(first.finish, ISB_FAILED);
    assert_refused(isb_engine_create(model, NULL, &other, &err), ISB_INVALID, "asleep");
    assert_refused(update_one(norm, &err), ISB_INVALID, "asleep");
    assert_int_equal(isb_model_wake(model, NULL), ISB_OK);
    assert_refused(isb_engine_submit(engine, &request, NULL, &err), ISB_INVALID, "has slept");
    isb_engine_destroy(engine);
    run_alone(model, request, &first);
    assert_same_outcome(&first, &second, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(an_update_fails_what_is_in_flight_and_drops_prefixes,
                                        open_model, close_model),
        cmocka_unit_test_setup_teardown(bad_tensors_are_refused, open_model, close_model),
        cmocka_unit_test_setup_teardown(an_engine_from_before_a_sleep_takes_no_request, open_model,
                                        close_model),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
