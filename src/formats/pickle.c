#include "formats/pickle.h"

#include "base/memory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A tensor takes about 30 steps, and Python fills a dict 1,000 entries at a time. */
enum {
    MAX_STEPS = 1 << 22,
    MAX_STACK = 1 << 14,
    MAX_DEPTH = 32,
    MAX_TEXT_BYTES = 1024,
    NEWEST_PROTOCOL = 5,
};

/* Named as in Python's pickle.py. */
enum {
    MARK = '(',
    EMPTY_TUPLE = ')',
    STOP = '.',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    NONE = 'N',
    BINPERSID = 'Q',
    REDUCE = 'R',
    BINUNICODE = 'X',
    BUILD = 'b',
    GLOBAL = 'c',
    BINGET = 'h',
    LONG_BINGET = 'j',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    SETITEM = 's',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    PROTO = 0x80,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
    SHORT_BINUNICODE = 0x8c,
    STACK_GLOBAL = 0x93,
    MEMOIZE = 0x94,
    FRAME = 0x95,
};

static const char ordered_dict[] = "collections.OrderedDict";

typedef isb_pickle_value value;

typedef struct machine {
    const char *at, *end;
    bool (*is_known)(const char *global);
    isb_pickle *pickle;
    value stack, memo;       /* only their items are used */
    size_t marks[MAX_DEPTH]; /* heights of the stack */
    size_t n_marks;
    isb_error *err;
} machine;

static isb_status fail_malformed(const machine *vm, const char *cause)
{
    return isb_fail(vm->err, ISB_DAMAGED, "the pickle is malformed: %s", cause);
}

static isb_status refuse(const machine *vm, const char *what)
{
    return isb_fail(vm->err, ISB_UNSUPPORTED,
                    "the pickle holds %s, and only a dict of tensors is read", what);
}

static isb_status take_bytes(machine *vm, size_t n_bytes, const char **start)
{
    if (n_bytes > (size_t)(vm->end - vm->at))
        return fail_malformed(vm, "it ends too soon");
    *start = vm->at;
    vm->at += n_bytes;
    return ISB_OK;
}

static isb_status take_number(machine *vm, size_t n_bytes, uint64_t *number)
{
    const char *start = NULL;
    ISB_TRY(take_bytes(vm, n_bytes, &start));
    *number = 0;
    memcpy(number, start, n_bytes);
    return ISB_OK;
}

static isb_status append(machine *vm, value *list, value *item)
{
    if (!isb_grow((void *)&list->items, &list->capacity, list->n_items + 1, sizeof(value *)))
        return isb_fail_memory(vm->err);
    list->items[list->n_items++] = item;
    return ISB_OK;
}

static isb_status push(machine *vm, value *item)
{
    if (vm->stack.n_items == MAX_STACK)
        return isb_fail(vm->err, ISB_UNSUPPORTED, "the pickle stacks more than %d values",
                        MAX_STACK);
    return append(vm, &vm->stack, item);
}

/* What lies under the last mark is out of reach. */
static isb_status require(const machine *vm, size_t n_values)
{
    size_t floor = vm->n_marks ? vm->marks[vm->n_marks - 1] : 0;
    return vm->stack.n_items - floor >= n_values ? ISB_OK
                                                 : fail_malformed(vm, "a value is missing");
}

static value *peek(const machine *vm, size_t n_above)
{
    return vm->stack.items[vm->stack.n_items - 1 - n_above];
}

static isb_status move_top(machine *vm, size_t n_values, value *list)
{
    vm->stack.n_items -= n_values;
    for (size_t i = 0; i < n_values; i++)
        ISB_TRY(append(vm, list, vm->stack.items[vm->stack.n_items + i]));
    return ISB_OK;
}

/* Replaces the top `n_items` of the stack with a new value that holds them. */
static isb_status make(machine *vm, isb_pickle_kind kind, size_t n_items)
{
    ISB_TRY(require(vm, n_items));
    value *made = malloc(sizeof *made);
    if (!made)
        return isb_fail_memory(vm->err);
    *made = (value){.kind = kind, .older = vm->pickle->newest};
    vm->pickle->newest = made;
    ISB_TRY(move_top(vm, n_items, made));
    return push(vm, made);
}

static isb_status load_integer(machine *vm, size_t n_bytes, bool is_signed)
{
    uint64_t bits = 0;
    if (n_bytes > sizeof bits)
        return refuse(vm, "an int beyond 64 bits");
    ISB_TRY(take_number(vm, n_bytes, &bits));
    if (is_signed && n_bytes > 0 && bits >> (8 * n_bytes - 1))
        bits |= UINT64_MAX << (8 * n_bytes - 1);
    ISB_TRY(make(vm, ISB_PICKLE_INT, 0));
    peek(vm, 0)->integer = (int64_t)bits;
    return ISB_OK;
}

static isb_status make_text(machine *vm, isb_pickle_kind kind, const char *text, size_t n_bytes)
{
    if (n_bytes > MAX_TEXT_BYTES || memchr(text, '\0', n_bytes))
        return refuse(vm, "a str that is too long for a name, or has a NUL");
    ISB_TRY(make(vm, kind, 0));
    peek(vm, 0)->text = isb_duplicate(text, n_bytes);
    return peek(vm, 0)->text ? ISB_OK : isb_fail_memory(vm->err);
}

static isb_status load_string(machine *vm, size_t length_bytes)
{
    uint64_t n_bytes = 0;
    const char *text = NULL;
    ISB_TRY(take_number(vm, length_bytes, &n_bytes));
    ISB_TRY(take_bytes(vm, n_bytes, &text));
    return make_text(vm, ISB_PICKLE_STR, text, n_bytes);
}

static isb_status load_line(machine *vm)
{
    const char *start = vm->at;
    const char *newline = memchr(start, '\n', (size_t)(vm->end - start));
    if (!newline)
        return fail_malformed(vm, "it ends too soon");
    vm->at = newline + 1;
    return make_text(vm, ISB_PICKLE_STR, start, (size_t)(newline - start));
}

static isb_status load_global(machine *vm)
{
    ISB_TRY(require(vm, 2));
    if (peek(vm, 1)->kind != ISB_PICKLE_STR || peek(vm, 0)->kind != ISB_PICKLE_STR)
        return fail_malformed(vm, "a global has no name");
    char name[128];
    (void)snprintf(name, sizeof name, "%s.%s", peek(vm, 1)->text, peek(vm, 0)->text);
    if (strcmp(name, ordered_dict) != 0 && !vm->is_known(name))
        return refuse(vm, name);
    vm->stack.n_items -= 2;
    return make_text(vm, ISB_PICKLE_GLOBAL, name, strlen(name));
}

static isb_status load_call(machine *vm)
{
    ISB_TRY(require(vm, 2));
    if (peek(vm, 1)->kind != ISB_PICKLE_GLOBAL || peek(vm, 0)->kind != ISB_PICKLE_TUPLE)
        return fail_malformed(vm, "a call has no function or no arguments");
    if (strcmp(peek(vm, 1)->text, ordered_dict) != 0)
        return make(vm, ISB_PICKLE_CALL, 2);
    if (peek(vm, 0)->n_items > 0)
        return refuse(vm, "an OrderedDict made from arguments");
    vm->stack.n_items -= 2;
    return make(vm, ISB_PICKLE_DICT, 0);
}

/* A state dict has one attribute, _metadata, which says nothing about its tensors. */
static isb_status drop_attributes(machine *vm)
{
    ISB_TRY(require(vm, 2));
    if (peek(vm, 1)->kind != ISB_PICKLE_DICT || peek(vm, 0)->kind != ISB_PICKLE_DICT)
        return refuse(vm, "an object with a state of its own");
    vm->stack.n_items--;
    return ISB_OK;
}

static isb_status set_items(machine *vm, size_t n_values)
{
    ISB_TRY(require(vm, n_values + 1));
    if (peek(vm, n_values)->kind != ISB_PICKLE_DICT || n_values % 2 != 0)
        return fail_malformed(vm, "entries without a dict, or a key without a value");
    return move_top(vm, n_values, peek(vm, n_values));
}

static isb_status open_mark(machine *vm)
{
    if (vm->n_marks == MAX_DEPTH)
        return isb_fail(vm->err, ISB_UNSUPPORTED, "the pickle nests deeper than %d", MAX_DEPTH);
    vm->marks[vm->n_marks++] = vm->stack.n_items;
    return ISB_OK;
}

static isb_status close_mark(machine *vm, bool as_tuple)
{
    if (vm->n_marks == 0)
        return fail_malformed(vm, "a mark is missing");
    size_t n_values = vm->stack.n_items - vm->marks[--vm->n_marks];
    return as_tuple ? make(vm, ISB_PICKLE_TUPLE, n_values) : set_items(vm, n_values);
}

/* Python numbers what it remembers in order. With no `index_bytes`, the number is implied. */
static isb_status remember(machine *vm, size_t index_bytes)
{
    uint64_t index = 0;
    ISB_TRY(take_number(vm, index_bytes, &index));
    ISB_TRY(require(vm, 1));
    if (index_bytes > 0 && index != vm->memo.n_items)
        return fail_malformed(vm, "its memo is out of order");
    return append(vm, &vm->memo, peek(vm, 0));
}

static isb_status recall(machine *vm, size_t index_bytes)
{
    uint64_t index = 0;
    ISB_TRY(take_number(vm, index_bytes, &index));
    if (index >= vm->memo.n_items)
        return fail_malformed(vm, "it refers to a value that it never gave");
    return push(vm, vm->memo.items[index]);
}

static isb_status refuse_opcode(const machine *vm, uint64_t opcode)
{
    static const char *const types[][2] = {
        {"]l", "a list"},
        {"FG", "a float"},
        {"BCTU\x8e\x96", "bytes"},
        {"\x8f\x91", "a set"},
    };
    for (size_t i = 0; opcode && i < ISB_COUNT(types); i++)
        if (strchr(types[i][0], (int)opcode))
            return refuse(vm, types[i][1]);
    char name[32];
    (void)snprintf(name, sizeof name, "opcode 0x%02x", (unsigned)opcode);
    return refuse(vm, name);
}

static isb_status step(machine *vm)
{
    uint64_t opcode = 0;
    uint64_t number = 0;
    ISB_TRY(take_number(vm, 1, &opcode));
    switch (opcode) {
    case PROTO:
        ISB_TRY(take_number(vm, 1, &number));
        return number <= NEWEST_PROTOCOL ? ISB_OK : refuse(vm, "an unknown protocol");
    case FRAME:
        return take_number(vm, 8, &number);
    case NONE:
        return make(vm, ISB_PICKLE_NONE, 0);
    case NEWTRUE:
    case NEWFALSE:
        return make(vm, ISB_PICKLE_BOOL, 0);
    case BININT1:
    case BININT2:
        return load_integer(vm, opcode == BININT1 ? 1 : 2, false);
    case BININT:
        return load_integer(vm, 4, true);
    case LONG1:
        ISB_TRY(take_number(vm, 1, &number));
        return load_integer(vm, number, true);
    case SHORT_BINUNICODE:
    case BINUNICODE:
        return load_string(vm, opcode == BINUNICODE ? 4 : 1);
    case EMPTY_TUPLE:
        return make(vm, ISB_PICKLE_TUPLE, 0);
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        return make(vm, ISB_PICKLE_TUPLE, opcode - TUPLE1 + 1);
    case EMPTY_DICT:
        return make(vm, ISB_PICKLE_DICT, 0);
    case SETITEM:
        return set_items(vm, 2);
    case MARK:
        return open_mark(vm);
    case TUPLE:
    case SETITEMS:
        return close_mark(vm, opcode == TUPLE);
    case GLOBAL:
        ISB_TRY(load_line(vm));
        ISB_TRY(load_line(vm));
        return load_global(vm);
    case STACK_GLOBAL:
        return load_global(vm);
    case REDUCE:
        return load_call(vm);
    case BUILD:
        return drop_attributes(vm);
    case BINPERSID:
        return make(vm, ISB_PICKLE_PERSISTENT, 1);
    case MEMOIZE:
        return remember(vm, 0);
    case BINPUT:
    case LONG_BINPUT:
        return remember(vm, opcode == BINPUT ? 1 : 4);
    case BINGET:
    case LONG_BINGET:
        return recall(vm, opcode == BINGET ? 1 : 4);
    case STOP:
        ISB_TRY(require(vm, 1));
        vm->pickle->root = peek(vm, 0);
        return vm->stack.n_items == 1 ? ISB_OK : fail_malformed(vm, "values are left over");
    default:
        return refuse_opcode(vm, opcode);
    }
}

isb_status isb_pickle_parse(const char *bytes, size_t n_bytes, bool (*is_known)(const char *global),
                            isb_pickle *out, isb_error *err)
{
    *out = (isb_pickle){0};
    machine vm = {
        .at = bytes, .end = bytes + n_bytes, .is_known = is_known, .pickle = out, .err = err};
    isb_status status = ISB_OK;
    for (int32_t n_steps = 0; status == ISB_OK && !out->root; n_steps++)
        status = n_steps < MAX_STEPS ? step(&vm)
                                     : isb_fail(err, ISB_UNSUPPORTED,
                                                "the pickle takes more than %d steps", MAX_STEPS);
    free((void *)vm.stack.items);
    free((void *)vm.memo.items);
    return status;
}

void isb_pickle_release(isb_pickle *pickle)
{
    while (pickle->newest) {
        value *dropped = pickle->newest;
        pickle->newest = dropped->older;
        free(dropped->text);
        free((void *)dropped->items);
        free(dropped);
    }
    pickle->root = NULL;
}

const char *isb_pickle_describe(const isb_pickle_value *subject)
{
    static const char *const names[] = {
        [ISB_PICKLE_NONE] = "None",
        [ISB_PICKLE_BOOL] = "a bool",
        [ISB_PICKLE_INT] = "an int",
        [ISB_PICKLE_STR] = "a str",
        [ISB_PICKLE_TUPLE] = "a tuple",
        [ISB_PICKLE_DICT] = "a dict",
        [ISB_PICKLE_PERSISTENT] = "a storage",
    };
    if (subject->kind == ISB_PICKLE_CALL)
        return subject->items[0]->text;
    return subject->kind == ISB_PICKLE_GLOBAL ? subject->text : names[subject->kind];
}
