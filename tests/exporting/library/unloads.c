/* Opens and closes a library many times, while a thread that has met one of its errors lives on. */
#define _POSIX_C_SOURCE 200809L
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#define OPEN(path) LoadLibraryA(path)
#define FIND(library, name) GetProcAddress(library, name)
#define CLOSE(library) FreeLibrary(library)
#else
#include <dlfcn.h>
#include <pthread.h>
#define OPEN(path) dlopen(path, RTLD_NOW)
#define FIND(library, name) dlsym(library, name)
#define CLOSE(library) dlclose(library)
#endif

enum { MORE_THAN_THERE_ARE_KEYS = 1100 };
static char **paths;

static void *cycle(void *failed) {
    for (int i = 0; i < MORE_THAN_THERE_ARE_KEYS; i++) {
        void *library = OPEN(paths[1]), *model;
        if (!library) return NULL;
        int (*load)(const char *, const void *, void **) = (void *)FIND(library, "lookup_load");
        void (*free_model)(void *) = (void *)FIND(library, "lookup_free");
        const char *(*last_error)(void) = (void *)FIND(library, "lookup_last_error");
        if (load(paths[2], NULL, &model)) return NULL;
        free_model(model);
        if (!load(NULL, NULL, &model) || strcmp(last_error(), "the folder is NULL")) return NULL;
        CLOSE(library);
    }
    *(int *)failed = 0;
    return NULL;
}

int main(int count, char **arguments) {
    int failed = count;
    paths = arguments;
#ifdef _WIN32
    cycle(&failed);
#else
    pthread_t thread;
    pthread_create(&thread, NULL, cycle, &failed);
    pthread_join(thread, NULL);
#endif
    return failed;
}
