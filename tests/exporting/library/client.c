/* Uses two exports of handmade.py as a C program would. The first argument names a check, and the others are folders. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "doubled.h"
#include "lookup.h"

#ifdef _WIN32
#include <windows.h>
typedef HANDLE thread;
#define THREAD_FUNCTION(name) static DWORD WINAPI name(void *argument)
#define START(handle, function, argument) (handle = CreateThread(NULL, 0, function, argument, 0, NULL))
#define JOIN(handle) WaitForSingleObject(handle, INFINITE)
#else
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>
typedef pthread_t thread;
#define THREAD_FUNCTION(name) static void *name(void *argument)
#define START(handle, function, argument) pthread_create(&handle, NULL, function, argument)
#define JOIN(handle) pthread_join(handle, NULL)
#endif

#define CHECK(condition) \
    ((condition) ? (void)0 : (printf("line %d: %s: %s\n", __LINE__, #condition, lookup_last_error()), exit(1)))
#define FAILS(call, status, text) (CHECK((call) == FIRESTEEL_##status), CHECK(strstr(lookup_last_error(), text)))
#define RUN(state, c) lookup_run(model, state, (c).inputs, 3, (c).outputs, 2)
/* Spoil one thing in a good call. */
#define REFUSES(change, status, text) (prepare(&c), (change), FAILS(RUN(state, c), status, text))

enum { CALLERS = 6, CALLS = 200 };

typedef struct {
    int64_t ids[64], team[2];
    float gains[64], rows[64][4];
    firesteel_tensor inputs[3], outputs[2];
} call;

static char **folders;
static lookup_model *model;
static lookup_state *state;

static void prepare(call *c) {
    memset(c, 0, sizeof *c);
    c->ids[0] = 1, c->ids[1] = 3, c->gains[0] = 1, c->gains[1] = 2;
    c->inputs[0] = (firesteel_tensor){c->ids, sizeof c->ids, FIRESTEEL_INT64, 1, {2}};
    c->inputs[1] = (firesteel_tensor){c->gains, sizeof c->gains, FIRESTEEL_FLOAT32, 1, {2}};
    c->inputs[2] = (firesteel_tensor){NULL, 0, FIRESTEEL_UINT8, 2, {0, 100}};
    c->outputs[0].data = c->rows, c->outputs[0].bytes = sizeof c->rows;
    c->outputs[1].data = c->team, c->outputs[1].bytes = sizeof c->team;
}

static float count_of(lookup_state *of) {
    firesteel_tensor tensor;
    CHECK(lookup_state_tensor(of, 0, &tensor) == FIRESTEEL_OK);
    CHECK(tensor.dtype == FIRESTEEL_FLOAT32 && tensor.rank == 0 && tensor.bytes == 4);
    return *(float *)tensor.data;
}

static void describes(void) {
    const firesteel_description *it = lookup_describe();
    CHECK(it->format == 1 && strstr(it->manifest, "\"prefix\": \"lookup\""));
    CHECK(it->input_count == lookup_input_count && it->output_count == 2 && it->state_count == lookup_state_count);
    CHECK(!strcmp(it->inputs[1].name, "gains") && it->inputs[1].dtype == FIRESTEEL_FLOAT32 && it->inputs[1].rank == 1);
    CHECK(it->outputs[0].min_shape[0] == 1 && it->outputs[0].max_shape[0] == 64 && it->outputs[0].max_shape[1] == 4);
    CHECK(!strcmp(it->states[1].name, "seen") && it->states[1].min_shape[0] == 3);
}

static void runs(void) {
    call c;
    prepare(&c);
    firesteel_tensor sized[2];
    CHECK(lookup_size_outputs(c.inputs, 3, sized, 2) == FIRESTEEL_OK);
    CHECK(sized[0].bytes == 32 && sized[0].rank == 2 && sized[0].shape[0] == 2 && sized[1].dtype == FIRESTEEL_INT64);
    CHECK(RUN(state, c) == FIRESTEEL_OK && c.rows[0][0] == 14 && c.rows[1][3] == 40 && c.rows[2][0] == 0);
    CHECK(c.outputs[0].shape[1] == 4 && c.outputs[0].bytes == sizeof c.rows && c.team[0] == 3);
    for (int64_t threads = 1; threads < 40; threads *= 3) {
        c.inputs[2].shape[1] *= 3; /* and the workspace grows */
        CHECK(lookup_set_threads(model, threads) == FIRESTEEL_OK && RUN(state, c) == 0 && c.team[0] == threads);
    }
    CHECK(lookup_set_threads(model, 0) == FIRESTEEL_OK && RUN(state, c) == 0 && c.team[0] >= 1);
}

static void keeps_states_apart(void) {
    call c;
    lookup_state *second;
    firesteel_tensor seen;
    prepare(&c);
    CHECK(lookup_create_state(model, &second) == FIRESTEEL_OK);
    CHECK(!RUN(state, c) && !RUN(state, c) && c.rows[0][0] == 15 && !RUN(second, c) && c.rows[0][0] == 14);
    CHECK(count_of(state) == 12 && count_of(second) == 11);
    CHECK(!lookup_state_tensor(second, 1, &seen) && *(int64_t *)seen.data == 2 && seen.shape[0] == 3);
    lookup_free(model), model = NULL; /* a state keeps the weights that it is reset from */
    CHECK(!lookup_reset_state(second) && count_of(second) == 10 && *(int64_t *)seen.data == 0 && count_of(state) == 12);
    lookup_free_state(second);
}

static void meets_another_export(void) {
    call c;
    doubled_model *other;
    doubled_state *its_state;
    lookup_model *confused;
    prepare(&c);
    CHECK(!doubled_load(folders[1], NULL, &other) && !doubled_create_state(other, &its_state));
    CHECK(!doubled_run(other, its_state, c.inputs, 3, c.outputs, 2) && c.rows[0][0] == 18);
    CHECK(!RUN(state, c) && c.rows[0][0] == 14);
    FAILS(RUN((lookup_state *)its_state, c), BAD_ARGUMENT, "the state is not one of this export");
    FAILS(lookup_set_threads((lookup_model *)other, 1), BAD_ARGUMENT, "the model is not one of this export");
    FAILS(lookup_load(folders[1], NULL, &confused), BAD_WEIGHTS, "the weights of another export");
    CHECK(!confused && !strcmp(doubled_last_error(), ""));
    doubled_free_state(its_state), doubled_free(other);
}

static void refuses(void) {
    call c;
    lookup_model *other;
    REFUSES(c.inputs[0].dtype = FIRESTEEL_INT32, BAD_DTYPE, "input 'ids' has dtype int32, and must have int64");
    REFUSES(c.inputs[0].dtype = -7, BAD_DTYPE, "has dtype unknown");
    REFUSES(c.inputs[1].rank = 99, BAD_SHAPE, "input 'gains' has 99 dimensions, and must have 1");
    REFUSES(c.inputs[0].shape[0] = 65, BAD_SHAPE, "size 65 in dimension 0, which must be in the range 1 to 64");
    REFUSES(c.inputs[0].shape[0] = INT64_MIN, BAD_SHAPE, "has size -9223372036854775808 in");
    REFUSES(c.inputs[2].shape[0] = 1, BAD_SHAPE, "'empty' has size 1 in dimension 0, which must be 0");
    REFUSES(c.inputs[1].shape[0] = 3, BAD_SHAPE, "must be 2, as in dimension 0 of input 'ids'");
    REFUSES(c.inputs[0].shape[0] = c.inputs[1].shape[0] = 26, BAD_SHAPE, "n = 26, m = 100, and the model needs that n % 13 != 0");
    REFUSES(c.inputs[0].data = NULL, BAD_ARGUMENT, "input 'ids' has NULL for its data");
    REFUSES(c.outputs[1].data = NULL, BAD_ARGUMENT, "output 'team' has NULL for its data");
    REFUSES(c.inputs[0].data = (char *)c.ids + 4, BAD_ARGUMENT, "not aligned to 8 bytes");
    REFUSES(c.inputs[1].bytes = 7, BAD_ARGUMENT, "input 'gains' has 7 bytes, and its shape needs 8");
    REFUSES(c.outputs[0].bytes = 31, BAD_ARGUMENT, "output 'rows' has 31 bytes, and its shape needs 32");
    REFUSES(c.outputs[0].data = c.gains + 1, BAD_ARGUMENT, "output 'rows' overlaps input 'gains'");
    REFUSES(c.outputs[1].data = c.ids + 1, BAD_ARGUMENT, "output 'team' overlaps input 'ids'");
    REFUSES(lookup_state_tensor(state, 1, &c.outputs[1]), BAD_ARGUMENT, "state 'seen' overlaps output 'team'");
    REFUSES(c.ids[1] = 50, CHECK_FAILED, "model.py:7 in forward");
    REFUSES(c.inputs[2].shape[1] = 1 << 29, OUT_OF_MEMORY, "cannot map 288230376151711744 bytes");
    REFUSES(c.inputs[2].shape[1] = INT32_MAX, OUT_OF_MEMORY, "no machine has enough");
    prepare(&c);
    FAILS(RUN(NULL, c), BAD_ARGUMENT, "the state is NULL");
    FAILS(lookup_run(NULL, state, c.inputs, 3, c.outputs, 2), BAD_ARGUMENT, "the model is NULL");
    FAILS(lookup_run(model, state, c.inputs, 2, c.outputs, 2), BAD_ARGUMENT, "inputs is 2, and the model has 3");
    FAILS(lookup_size_outputs(c.inputs, 3, NULL, 2), BAD_ARGUMENT, "the array of outputs is NULL");
    FAILS(lookup_state_tensor(state, 2, c.outputs), BAD_ARGUMENT, "no tensor 2");
    FAILS(lookup_create_state(model, NULL), BAD_ARGUMENT, "NULL");
    FAILS(lookup_reset_state(NULL), BAD_ARGUMENT, "NULL");
    FAILS(lookup_set_threads(model, -1), BAD_ARGUMENT, "is -1");
    FAILS(lookup_load(NULL, NULL, &other), BAD_ARGUMENT, "the folder is NULL");
    FAILS(lookup_load(folders[0], NULL, NULL), BAD_ARGUMENT, "NULL");
    FAILS(lookup_load("no such folder", NULL, &other), UNREADABLE_FILE, "cannot read no such folder/weights");
    FAILS(lookup_load(folders[0], &(firesteel_options){0, "mmx", 0}, &other), BAD_ARGUMENT, "no code for 'mmx'");
    static char endless[20000];
    memset(endless, 'x', sizeof endless - 1);
    FAILS(lookup_load(endless, NULL, &other), BAD_ARGUMENT, "too long");
    FAILS(lookup_load(folders[0], &(firesteel_options){0, endless, 0}, &other), BAD_ARGUMENT, "no code for 'xxx");
    lookup_free(NULL), lookup_free_state(NULL);
    CHECK(count_of(state) == 10 && !RUN(state, c) && c.rows[0][0] == 14);
}

THREAD_FUNCTION(caller) {
    int64_t own = (char *)argument - (char *)folders;
    char expected[32];
    call c;
    lookup_state *own_state;
    prepare(&c);
    sprintf(expected, "has size %d in", (int)own + 100);
    CHECK(!strcmp(lookup_last_error(), "") && !lookup_create_state(model, &own_state));
    for (int i = 0; i < CALLS; i++) {
        c.inputs[0].shape[0] = own + 100, c.inputs[2].shape[1] = i * own;
        CHECK(RUN(own_state, c) == FIRESTEEL_BAD_SHAPE);
        c.inputs[0].shape[0] = 2;
        CHECK(!RUN(own_state, c) && c.rows[0][0] == 14 + i && c.team[0] >= 1 && c.team[0] <= 4);
        CHECK(!RUN(state, c) && !lookup_set_threads(model, 1 + i % 4) && strstr(lookup_last_error(), expected));
    }
    lookup_free_state(own_state);
    return 0;
}

static void serves_many_threads(void) {
    thread threads[CALLERS];
    for (int i = 0; i < CALLERS; i++) START(threads[i], caller, (char *)folders + i);
    for (int i = 0; i < CALLERS; i++) JOIN(threads[i]);
    CHECK(count_of(state) == 10 + CALLERS * CALLS);
}

#ifndef _WIN32
static void forks(void) {
    call c;
    int status;
    prepare(&c);
    for (int generation = 0; generation < 3; generation++) {
        CHECK(!RUN(state, c) && c.team[0] == 3 && c.rows[0][0] == 14 + generation);
        if (fork()) {
            CHECK(wait(&status) > 0 && status == 0 && !RUN(state, c) && c.team[0] == 3);
            return;
        }
    }
}
#endif

int main(int count, char **arguments) {
    const struct { const char *name; void (*function)(void); } checks[] = {
        {"describes", describes},
        {"runs", runs},
        {"keeps_states_apart", keeps_states_apart},
        {"meets_another_export", meets_another_export},
        {"refuses", refuses},
        {"serves_many_threads", serves_many_threads},
#ifndef _WIN32
        {"forks", forks},
#endif
    };
    folders = arguments + 2;
    if (!strcmp(arguments[1], "load")) { /* say what each folder gives */
        for (int i = 0; i < count - 2; i++) {
            int status = lookup_load(folders[i], NULL, &model);
            printf("%d %s\n", status, status ? lookup_last_error() : lookup_instruction_set(model));
            lookup_free(model);
        }
        return 0;
    }
    CHECK(!lookup_load(folders[0], &(firesteel_options){3, NULL, 0}, &model) && !lookup_create_state(model, &state));
    for (size_t i = 0; i < sizeof checks / sizeof *checks; i++)
        if (!strcmp(arguments[1], checks[i].name)) checks[i].function(), puts("ok"), fflush(stdout);
    lookup_free(model), lookup_free_state(state);
    return 0;
}
