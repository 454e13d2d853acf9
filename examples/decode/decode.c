/* Greedy decoding in C, with the language model that export_decoder.py writes. That file says how to build this.
 *
 *     decode FOLDER COUNT TOKEN...     prints the COUNT tokens that follow the prompt
 */
#include <stdio.h>
#include <stdlib.h>

#include "decoder.h"

static void check(int status) {
    if (status != FIRESTEEL_OK) {
        fprintf(stderr, "decode: %s\n", decoder_last_error());
        exit(1);
    }
}

static void *allocate(size_t bytes) {
    void *memory = malloc(bytes);
    if (!memory) abort();
    return memory;
}

int main(int argc, char **argv) {
    if (argc < 4) {
        fprintf(stderr, "usage: decode FOLDER COUNT TOKEN...\n");
        return 2;
    }
    int64_t length = argc - 3, *tokens = allocate(length * sizeof *tokens);
    for (int64_t i = 0; i < length; i++) tokens[i] = atoll(argv[3 + i]);

    decoder_model *model;
    decoder_state *cache; /* one for each text */
    check(decoder_load(argv[1], NULL, &model));
    check(decoder_create_state(model, &cache));

    firesteel_tensor input = {tokens, length * sizeof *tokens, FIRESTEEL_INT64, 2, {1, length}}, output;
    check(decoder_size_outputs(&input, 1, &output, 1));
    float *logits = output.data = allocate(output.bytes);

    /* The first call takes the whole prompt, and each later one the token that was chosen last. */
    for (int left = atoi(argv[2]); left > 0; left--) {
        check(decoder_run(model, cache, &input, 1, &output, 1));
        int64_t best = 0;
        for (int64_t token = 1; token < output.shape[0]; token++)
            if (logits[token] > logits[best]) best = token;
        printf("%ld%c", (long)best, left > 1 ? ' ' : '\n');
        tokens[0] = best;
        input.shape[1] = 1;
    }

    decoder_free_state(cache);
    decoder_free(model);
    free(logits);
    free(tokens);
    return 0;
}
