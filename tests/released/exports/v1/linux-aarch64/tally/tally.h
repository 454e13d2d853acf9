/* The C API of "Tally", as firesteel 0.1.0 exported it for linux-aarch64. Link with libtally.so.
 *
 * Inputs:
 *   0  "ids"  int64 [ids_dim0]
 *
 * Outputs:
 *   0  "rows"  float32 [ids_dim0, 4]
 *   1  "so_far"  float32 [4]
 *
 * State:
 *   0  "total"  float32 [4]
 *
 * Sizes:
 *   2 <= ids_dim0 <= 16
 *
 * Any function may be called from any thread. One that returns an int gives FIRESTEEL_OK, or else another
 * firesteel_status, which tally_last_error explains.
 */
#ifndef FIRESTEEL_EXPORT_tally_H
#define FIRESTEEL_EXPORT_tally_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The headers of all exports share these. */
#ifndef FIRESTEEL_MAX_RANK
#define FIRESTEEL_MAX_RANK 16

enum firesteel_status {
    FIRESTEEL_OK = 0,
    FIRESTEEL_BAD_ARGUMENT = 1,
    FIRESTEEL_BAD_DTYPE = 2,
    FIRESTEEL_BAD_SHAPE = 3,
    FIRESTEEL_CHECK_FAILED = 4,
    FIRESTEEL_UNREADABLE_FILE = 5,
    FIRESTEEL_BAD_WEIGHTS = 6,
    FIRESTEEL_NEWER_FORMAT = 7,
    FIRESTEEL_OUT_OF_MEMORY = 8,
    FIRESTEEL_UNSUPPORTED_PROCESSOR = 9
};

enum firesteel_dtype {
    FIRESTEEL_BOOL = 1,
    FIRESTEEL_UINT8 = 2,
    FIRESTEEL_INT8 = 3,
    FIRESTEEL_UINT16 = 4,
    FIRESTEEL_INT16 = 5,
    FIRESTEEL_UINT32 = 6,
    FIRESTEEL_INT32 = 7,
    FIRESTEEL_UINT64 = 8,
    FIRESTEEL_INT64 = 9,
    FIRESTEEL_FLOAT16 = 10,
    FIRESTEEL_BFLOAT16 = 11,
    FIRESTEEL_FLOAT32 = 12,
    FIRESTEEL_FLOAT64 = 13,
    FIRESTEEL_COMPLEX64 = 14,
    FIRESTEEL_COMPLEX128 = 15
};

/* A contiguous array in row-major order, in the caller's memory. */
typedef struct firesteel_tensor {
    void *data;    /* aligned as its elements are. A multiple of 64 bytes is fastest */
    int64_t bytes; /* that there is room for at `data` */
    int64_t dtype;
    int64_t rank;
    int64_t shape[FIRESTEEL_MAX_RANK];
} firesteel_tensor;

/* An input, an output, or a tensor of the state. A size is fixed where its min and its max are equal. */
typedef struct firesteel_port {
    const char *name; /* UTF-8 */
    int64_t dtype;
    int64_t rank;
    int64_t min_shape[FIRESTEEL_MAX_RANK];
    int64_t max_shape[FIRESTEEL_MAX_RANK];
} firesteel_port;

typedef struct firesteel_description {
    int64_t format;
    const char *manifest; /* the text of manifest.json */
    int64_t input_count, output_count, state_count;
    const firesteel_port *inputs, *outputs, *states;
} firesteel_description;

/* Zero is the default of each. */
typedef struct firesteel_options {
    int64_t threads;             /* counting the caller's. By default, one for each processor that may be used */
    const char *instruction_set; /* of one of the manifest's variants. By default, the fastest that can run */
    int64_t trust_weights;       /* 1 skips their checksum, so that loading reads none of them */
} firesteel_options;
#endif

typedef struct tally_model tally_model;
typedef struct tally_state tally_state;

enum {
    tally_input_count = 1,
    tally_output_count = 2,
    tally_state_count = 1
};

/* The result is a constant of the library. */
const firesteel_description *tally_describe(void);

/* Map the weights in `folder`, and choose the code for this processor. `options` may be NULL. */
int tally_load(const char *folder, const firesteel_options *options, tally_model **model);

/* Set the count of threads that later calls share. 0 gives the default. */
int tally_set_threads(tally_model *model, int64_t threads);

/* Name the variant that was chosen. */
const char *tally_instruction_set(const tally_model *model);

/* Set each output's bytes, dtype, rank and shape, from the inputs' shapes. No `data` is read or written. */
int tally_size_outputs(
    const firesteel_tensor *inputs, int64_t input_count, firesteel_tensor *outputs, int64_t output_count);

/* Run the model. The caller gives each output its `data` and `bytes`, and the call sets the rest. `state` may be NULL
 * if the model has none. Calls with one state take turns, and a call that fails leaves its state as it was. */
int tally_run(
    tally_model *model, tally_state *state,
    const firesteel_tensor *inputs, int64_t input_count, firesteel_tensor *outputs, int64_t output_count);

/* Its threads end and its memory is released, once its states are freed too. Do so before unloading the library. */
void tally_free(tally_model *model);

/* Make a state with the values that it had when the model was exported. A model may have any number. */
int tally_create_state(tally_model *model, tally_state **state);

/* Give a state those values again. */
int tally_reset_state(tally_state *state);

/* Describe one tensor of a state. Its `data` is the state's own, and may be read and written between calls. */
int tally_state_tensor(tally_state *state, int64_t index, firesteel_tensor *tensor);

void tally_free_state(tally_state *state);

/* Explain this thread's last failure, in UTF-8. The text lasts until its next one. */
const char *tally_last_error(void);

#ifdef __cplusplus
}
#endif

#endif
