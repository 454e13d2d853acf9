/* Runs the export named "model" on each variant that can run here. It knows of the model only what `describe` tells.
 * Input N is read from FOLDER/N, and output N of variant V is written to FOLDER/V.N. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static void transfer(firesteel_tensor *tensor, const char *path, int is_output) {
    FILE *file = fopen(path, is_output ? "wb" : "rb");
    size_t bytes = (size_t)tensor->bytes;
    if (!file || (is_output ? fwrite(tensor->data, 1, bytes, file) : fread(tensor->data, 1, bytes, file)) != bytes) abort();
    fclose(file);
}

int main(int count, char **arguments) {
    const firesteel_description *it = model_describe();
    firesteel_tensor inputs[model_input_count], outputs[model_output_count];
    char path[4096];
    for (int i = 0; i < model_input_count; i++) {
        inputs[i] = (firesteel_tensor){NULL, it->inputs[i].dtype == FIRESTEEL_FLOAT32 ? 4 : 8, it->inputs[i].dtype, 0, {0}};
        for (; inputs[i].rank < it->inputs[i].rank; inputs[i].rank++)
            inputs[i].bytes *= inputs[i].shape[inputs[i].rank] = it->inputs[i].max_shape[inputs[i].rank];
        inputs[i].data = malloc(inputs[i].bytes);
        sprintf(path, "%s/%d", arguments[2], i), transfer(inputs + i, path, 0);
    }
    if (model_size_outputs(inputs, model_input_count, outputs, model_output_count)) abort();
    for (int variant = 3; variant < count; variant++) {
        model_model *model;
        int status = model_load(arguments[1], &(firesteel_options){3, arguments[variant], 0}, &model);
        if (status == FIRESTEEL_UNSUPPORTED_PROCESSOR) continue;
        for (int i = 0; i < model_output_count; i++) outputs[i].data = calloc(1, outputs[i].bytes);
        if (status || model_run(model, NULL, inputs, model_input_count, outputs, model_output_count))
            return puts(model_last_error()), 1;
        for (int i = 0; i < model_output_count; i++)
            sprintf(path, "%s/%s.%d", arguments[2], arguments[variant], i), transfer(outputs + i, path, 1);
        puts(arguments[variant]), model_free(model);
    }
    return 0;
}
