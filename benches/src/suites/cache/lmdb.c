// Fills an LMDB file in batches and reads it shuffled. It prints the rows a second of each.
// Usage: peer DIRECTORY ROWS ROW_BYTES SECONDS

#include <lmdb.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define BATCH_ROWS 256
#define MUST(call) do { if (call) { fprintf(stderr, "failed: %s\n", #call); exit(1); } } while (0)

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static MDB_env *env;
static MDB_dbi table;
static size_t rows, row_bytes;

static void gather(size_t *ids, size_t count, char *out) {
    MDB_txn *transaction;
    MUST(mdb_txn_begin(env, NULL, MDB_RDONLY, &transaction));
    for (size_t at = 0; at < count; at++) {
        MDB_val key = {sizeof *ids, ids + at}, value;
        MUST(mdb_get(transaction, table, &key, &value));
        memcpy(out + at * row_bytes, value.mv_data, row_bytes);
    }
    mdb_txn_abort(transaction);
}

static size_t batch_from(size_t first) {
    return rows - first < BATCH_ROWS ? rows - first : BATCH_ROWS;
}

int main(int count, char **arguments) {
    MUST(count != 5);
    rows = atol(arguments[2]), row_bytes = atol(arguments[3]);
    char *array = aligned_alloc(4096, rows * row_bytes);
    char *out = aligned_alloc(4096, BATCH_ROWS * row_bytes);
    size_t *order = malloc(rows * sizeof *order);
    MUST(!array || !out || !order);
    for (size_t at = 0; at < rows * row_bytes / 8; at++)
        ((uint64_t *)array)[at] = (at + 1) * 0x9e3779b97f4a7c15;
    for (size_t id = 0; id < rows; id++) {
        size_t other = random() % (id + 1);
        order[id] = other == id ? id : order[other], order[other] = id;
    }
    MUST(mdb_env_create(&env));
    MUST(mdb_env_set_mapsize(env, 4 * rows * row_bytes + (64 << 20)));
    MUST(mdb_env_open(env, arguments[1], MDB_NOSYNC | MDB_NOMEMINIT | MDB_WRITEMAP, 0600));

    double start = now();
    for (size_t first = 0; first < rows; first += BATCH_ROWS) {
        MDB_txn *transaction;
        MUST(mdb_txn_begin(env, NULL, 0, &transaction));
        MUST(mdb_dbi_open(transaction, NULL, MDB_INTEGERKEY, &table));
        for (size_t id = first; id < first + batch_from(first); id++) {
            MDB_val key = {sizeof id, &id}, value = {row_bytes, array + id * row_bytes};
            MUST(mdb_put(transaction, table, &key, &value, MDB_APPEND));
        }
        MUST(mdb_txn_commit(transaction));
    }
    double fill_rate = rows / (now() - start);

    for (size_t first = 0; first < rows; first += BATCH_ROWS) {
        gather(order + first, batch_from(first), out);
        for (size_t at = 0; at < batch_from(first); at++)
            MUST(memcmp(out + at * row_bytes, array + order[first + at] * row_bytes, row_bytes));
    }
    size_t read = 0;
    for (start = now(); read == 0 || now() - start < atof(arguments[4]);) {
        gather(order + read % rows, batch_from(read % rows), out);
        read += batch_from(read % rows);
    }
    printf("[%f, %f]\n", fill_rate, read / (now() - start));
}
