// The per-token arithmetic of losses and their statistics. lua/types/array.lua describes each function.
#include "host/bind/array_module.h"

#include <math.h>
#include <string.h>

#include "host/base/memory.h"

#define ARRAY_TYPE "array"
#define SPARE_ARRAYS "qhost.spare_arrays" // a list in the registry

enum { LARGE = 4096 }; // from this count on, fresh pages cost more than the arithmetic on them

static Array *check_array(lua_State *L, int index) {
    return luaL_checkudata(L, index, ARRAY_TYPE);
}

static Array *check_array_of(lua_State *L, int index, size_t count) {
    Array *array = check_array(L, index);
    if (array->count != count) bind_raisef(L, "expected an array of %zu, got %zu", count, array->count);
    return array;
}

static int length(lua_State *L) {
    lua_pushnumber(L, (double)check_array(L, 1)->count);
    return 1;
}

static int item(lua_State *L) {
    const Array *array = check_array(L, 1);
    if (!bind_is_integer(L, 2, 1, (int64_t)array->count)) return 0;
    lua_pushnumber(L, array->values[lua_tointeger(L, 2) - 1]);
    return 1;
}

// Pushes the array that was recycled last if it has room, or else nothing.
static Array *take_spare(lua_State *L, size_t count) {
    luaL_newmetatable(L, SPARE_ARRAYS);
    int last = (int)lua_objlen(L, -1);
    lua_rawgeti(L, -1, last);
    lua_pushnil(L);
    lua_rawseti(L, -3, last);
    lua_remove(L, -2);
    Array *array = lua_touserdata(L, -1);
    if (array && array->capacity >= count) return array;
    lua_pop(L, 1);
    return NULL;
}

static int recycle(lua_State *L) {
    Array *array = check_array(L, 1);
    if (array->count < LARGE) return 0;
    array->count = 0; // so a second call does nothing
    luaL_newmetatable(L, SPARE_ARRAYS);
    lua_pushvalue(L, 1);
    lua_rawseti(L, -2, (int)lua_objlen(L, -2) + 1);
    return 0;
}

Array *bind_new_array(lua_State *L, size_t count) {
    Array *array = count < LARGE ? NULL : take_spare(L, count);
    if (array) {
        array->count = count;
        memset(array->values, 0, count * sizeof(double));
        return array;
    }
    size_t capacity = count < LARGE ? count : round_up(count, LARGE);
    array = bind_buffer(L, sizeof(Array) + capacity * sizeof(double), 1);
    *array = (Array){count, capacity};
    if (luaL_newmetatable(L, ARRAY_TYPE))
        luaL_register(L, NULL, (const luaL_Reg[]){{"__len", length}, {"__index", item}, {0}});
    lua_setmetatable(L, -2);
    return array;
}

static int zeros(lua_State *L) {
    bind_new_array(L, bind_integer(L, 1, "count", 0, 1 << 27));
    return 1;
}

static int from_list(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    Array *array = bind_new_array(L, lua_objlen(L, 1));
    bind_read_numbers(L, 1, 1, (int)array->count, array->values);
    return 1;
}

static int masked(lua_State *L) {
    enum { VALUES = 1, MASK, LENGTH };
    bool is_list = lua_istable(L, VALUES), has_mask = lua_toboolean(L, MASK);
    double constant = is_list ? 0 : luaL_checknumber(L, VALUES);
    if (has_mask) luaL_checktype(L, MASK, LUA_TTABLE);
    int tokens = (int)bind_integer(L, LENGTH, "length", 0, 1 << 27);
    Array *array = bind_new_array(L, tokens);
    array->count = 0;
    for (int first = 2; first <= tokens; first += BIND_CHUNK) {
        int count = MIN(BIND_CHUNK, tokens - first + 1);
        double mask[BIND_CHUNK], values[BIND_CHUNK];
        if (has_mask) bind_read_numbers(L, MASK, first, count, mask);
        if (is_list) bind_read_numbers(L, VALUES, first, count, values);
        for (int i = 0; i < count; i++)
            if (!has_mask || mask[i] == 1) array->values[array->count++] = is_list ? values[i] : constant;
    }
    return 1;
}

static int concat(lua_State *L) {
    luaL_checktype(L, 1, LUA_TTABLE);
    size_t parts = lua_objlen(L, 1), count = 0;
    for (size_t i = 1; i <= parts; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, 1, (int)i);
        count += check_array(L, -1)->count;
    }
    double *next = bind_new_array(L, count)->values;
    for (size_t i = 1; i <= parts; i++, lua_pop(L, 1)) {
        lua_rawgeti(L, 1, (int)i);
        const Array *part = check_array(L, -1);
        next = mempcpy(next, part->values, part->count * sizeof(double));
    }
    return 1;
}

static int by_token(lua_State *L) {
    const Array *array = check_array(L, 1);
    int64_t skipped = bind_integer(L, 2, "skipped", 0, (int64_t)array->count);
    int tokens = (int)bind_integer(L, 3, "tokens", 1, (int64_t)array->count - skipped + 1);
    lua_createtable(L, tokens, 0);
    for (int i = 1; i <= tokens; i++) {
        lua_pushnumber(L, i == 1 ? 0 : array->values[skipped + i - 2]);
        lua_rawseti(L, -2, i);
    }
    return 1;
}

static int floats(lua_State *L) {
    const Array *array = check_array(L, 1);
    float *rounded = bind_buffer(L, array->count, sizeof *rounded);
    for (size_t i = 0; i < array->count; i++) rounded[i] = (float)array->values[i];
    lua_pushlstring(L, (const char *)rounded, array->count * sizeof *rounded);
    return 1;
}

static int first_not_finite(lua_State *L) {
    const Array *array = check_array(L, 1);
    for (size_t i = 0; i < array->count; i++) {
        if (isfinite(array->values[i])) continue;
        lua_pushnumber(L, (double)i + 1);
        return 1;
    }
    return 0;
}

// Checks that the array at `index` has a length for each entry of `runs`, and that they add up to `tokens`.
static const double *check_lengths(lua_State *L, int index, const Array *runs, const Array *tokens) {
    const double *lengths = check_array_of(L, index, runs->count)->values;
    double total = 0;
    for (size_t i = 0; i < runs->count; i++) total += lengths[i] >= 0 ? ceil(lengths[i]) : NAN;
    if (total != (double)tokens->count) bind_raisef(L, "the lengths don't add up to %zu", tokens->count);
    return lengths;
}

static int add_sums(lua_State *L) {
    Array *runs = check_array(L, 1), *tokens = check_array(L, 2);
    const double *lengths = check_lengths(L, 3, runs, tokens), *token = tokens->values;
    for (size_t run = 0; run < runs->count; run++) {
        double sum = runs->values[run];
        for (const double *end = token + (size_t)lengths[run]; token < end; token++) sum += *token;
        runs->values[run] = sum;
    }
    lua_settop(L, 1);
    return 1;
}

static int add_repeated(lua_State *L) {
    Array *tokens = check_array(L, 1), *runs = check_array(L, 2);
    const double *lengths = check_lengths(L, 3, runs, tokens);
    double *token = tokens->values;
    for (size_t run = 0; run < runs->count; run++)
        for (const double *end = token + (size_t)lengths[run]; token < end; token++)
            *token += runs->values[run];
    lua_settop(L, 1);
    return 1;
}

// An array, or a number that stands for every entry of one.
typedef struct {
    const double *values;
    size_t stride;
    double number;
} Operand;

static void read_operand(lua_State *L, int index, size_t count, Operand *operand) {
    operand->stride = lua_type(L, index) != LUA_TNUMBER;
    operand->number = lua_tonumber(L, index);
    operand->values = operand->stride ? check_array_of(L, index, count)->values : &operand->number;
}

static int sum(lua_State *L) {
    const Array *a = check_array(L, 1);
    double total = 0;
    if (lua_isnoneornil(L, 2)) {
        for (size_t i = 0; i < a->count; i++) total += a->values[i];
    } else {
        const Array *b = check_array_of(L, 2, a->count), *c = check_array_of(L, 3, a->count);
        for (size_t i = 0; i < a->count; i++) total += a->values[i] * b->values[i] * c->values[i];
    }
    lua_pushnumber(L, total);
    return 1;
}

static int distance(lua_State *L) {
    const Array *a = check_array(L, 1), *b = check_array_of(L, 2, a->count);
    double total = 0, count = 0;
    for (size_t i = 0; i < a->count; i++) {
        if (isnan(a->values[i])) continue;
        total += fabs(a->values[i] - b->values[i]);
        count++;
    }
    lua_pushnumber(L, total);
    lua_pushnumber(L, count);
    return 2;
}

// One step of the chain rule. A zero on either side wins over an infinity or a NaN on the other.
static inline double chain(double upstream, double derivative) {
    return upstream == 0 || derivative == 0 ? 0 : upstream * derivative;
}

// Unlike fmin and fmax, these pass a NaN on.
#define SMALLER (a <= b || isnan(a) ? a : b)
#define LARGER (a >= b || isnan(a) ? a : b)
// The part of the gradient that goes to `a`, where the result is one of the operands.
#define CHOSE_A(tie) (a == b ? (tie) : a == y)

// Each operation's name, its result y, and the derivatives of y by a and by b.
// clang-format off
#define OPERATIONS(X)                                                                          \
    X(add, a + b, 1, 1)                                                                        \
    X(sub, a - b, 1, -1)                                                                       \
    X(mul, a * b, b, a)                                                                        \
    X(div, a / b, 1 / b, -y / b)                                                               \
    X(pow, pow(a, b), chain(b, pow(a, b - 1)), a == 0 && b >= 0 ? 0 : y * log(a))              \
    X(min, SMALLER, CHOSE_A(0.5), 1 - CHOSE_A(0.5))                                            \
    X(max, LARGER, CHOSE_A(0.5), 1 - CHOSE_A(0.5))                                             \
    X(at_most, SMALLER, CHOSE_A(1), 1 - CHOSE_A(1))                                            \
    X(at_least, LARGER, CHOSE_A(1), 1 - CHOSE_A(1))                                            \
    X(lt, a < b, 0, 0)                                                                         \
    X(le, a <= b, 0, 0)                                                                        \
    X(gt, a > b, 0, 0)                                                                         \
    X(ge, a >= b, 0, 0)                                                                        \
    X(eq, a == b, 0, 0)                                                                        \
    X(ne, a != b, 0, 0)                                                                        \
    X(exp, exp(a), y, 0)                                                                       \
    X(log, log(a), 1 / a, 0)                                                                   \
    X(sqrt, sqrt(a), 0.5 / y, 0)                                                               \
    X(abs, fabs(a), (a > 0) - (a < 0), 0)                                                      \
    X(sigmoid, 1 / (1 + exp(-a)), y * (1 - y), 0)                                              \
    X(log_sigmoid, fmin(a, 0) - log(1 + exp(-fabs(a))), 1 / (1 + exp(a)), 0)

#define QUOTED(name, ...) #name,
#define CODE(name, ...) OPERATION_##name,
static const char *const names[] = {OPERATIONS(QUOTED) NULL};
typedef enum { OPERATIONS(CODE) } Operation;

#define FOR_EACH(statement)                                                                    \
    for (size_t i = 0; i < result->count; i++) {                                               \
        double a = left.values[i * left.stride], b = right.values[i * right.stride];           \
        double y = result->values[i];                                                          \
        (void)a, (void)b, (void)y, statement;                                                  \
    }
#define FORWARD(name, value, by_a, by_b)                                                       \
    case OPERATION_##name:                                                                     \
        FOR_EACH(result->values[i] = (value))                                                  \
        break;
#define BACKWARD(name, value, by_a, by_b)                                                      \
    case OPERATION_##name:                                                                     \
        if (d_a) FOR_EACH(d_a[i] += chain(upstream[i], by_a))                                  \
        if (d_b) FOR_EACH(d_b[i] += chain(upstream[i], by_b))                                  \
        break;
// clang-format on

enum { NAME = 1, LEFT, RIGHT, RESULT, UPSTREAM, D_LEFT, D_RIGHT }; // the arguments of the next two

static int apply(lua_State *L) {
    Operation operation = luaL_checkoption(L, NAME, NULL, names);
    size_t count = check_array(L, lua_type(L, LEFT) == LUA_TNUMBER ? RIGHT : LEFT)->count;
    Operand left, right;
    read_operand(L, LEFT, count, &left);
    read_operand(L, RIGHT, count, &right);
    Array *result = bind_new_array(L, count);
    switch (operation) { OPERATIONS(FORWARD) }
    return 1;
}

static int add_gradients(lua_State *L) {
    Operation operation = luaL_checkoption(L, NAME, NULL, names);
    const Array *result = check_array(L, RESULT);
    Operand left, right;
    read_operand(L, LEFT, result->count, &left);
    read_operand(L, RIGHT, result->count, &right);
    const double *upstream = check_array_of(L, UPSTREAM, result->count)->values;
    double *d_a = lua_toboolean(L, D_LEFT) ? check_array_of(L, D_LEFT, result->count)->values : NULL;
    double *d_b = lua_toboolean(L, D_RIGHT) ? check_array_of(L, D_RIGHT, result->count)->values : NULL;
    switch (operation) { OPERATIONS(BACKWARD) }
    return 0;
}

int bind_array_module(lua_State *L) {
    static const luaL_Reg functions[] = {{"zeros", zeros},
                                         {"from_list", from_list},
                                         {"masked", masked},
                                         {"concat", concat},
                                         {"by_token", by_token},
                                         {"floats", floats},
                                         {"first_not_finite", first_not_finite},
                                         {"add_sums", add_sums},
                                         {"add_repeated", add_repeated},
                                         {"sum", sum},
                                         {"distance", distance},
                                         {"recycle", recycle},
                                         {"apply", apply},
                                         {"add_gradients", add_gradients},
                                         {0}};
    return bind_push_module(L, functions);
}
