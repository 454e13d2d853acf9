/* Calls the executor on AArch64 through its C ABI, for emulated_neon.py. The file holds the job, then code and data. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { FIRESTEEL_PAUSED = 2 };
typedef int64_t Run(const void *context, const void *table, const void *slots, void *cursor);

/* Places are offsets in the file. `fixups` are pairs: a place, and the place of a symbol's name or 0 for the file. */
struct Job { int64_t status, code_end, run, context, table, slots, fixups, fixup_count; };

/* As much of OpenMP as the executor imports. */
static void (*task)(void *), *argument;
static int team_size;
static __thread int thread_number;

int omp_get_thread_num(void) { return thread_number; }
int omp_get_num_threads(void) { return team_size; }

static void *member(void *number) {
    thread_number = (intptr_t)number;
    task(argument);
    return NULL;
}

void GOMP_parallel(void (*function)(void *), void *data, unsigned threads, unsigned flags) {
    task = function, argument = data, team_size = threads;
    pthread_t others[threads];
    for (intptr_t i = 1; i < threads; i++) pthread_create(&others[i], NULL, member, (void *)i);
    member(0);
    for (intptr_t i = 1; i < threads; i++) pthread_join(others[i], NULL);
}

int main(int count, char **arguments) {
    int descriptor = open(arguments[1], O_RDWR);
    char *file = mmap(NULL, lseek(descriptor, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    struct Job *job = (struct Job *)file;
    dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
    int64_t *fixup = (int64_t *)(file + job->fixups);
    for (int64_t i = 0; i < job->fixup_count; i++, fixup += 2) {
        char *address = fixup[1] ? dlsym(RTLD_DEFAULT, file + fixup[1]) : file;
        if (!address) return fprintf(stderr, "no symbol %s\n", file + fixup[1]);
        *(int64_t *)(file + fixup[0]) += (int64_t)address;
    }
    if (mprotect(file + 4096, job->code_end - 4096, PROT_READ | PROT_EXEC)) return perror("mprotect"), 1;
    Run *run = (Run *)(file + job->run);
    int64_t cursor[256] = {0};
    do job->status = run(file + job->context, file + job->table, file + job->slots, cursor);
    while (job->status == FIRESTEEL_PAUSED);
    return 0;
}
