/* The loops of `ferrow perf`, over another library, with the same lines of JSON as output.
 *
 * Usage: peer latency|stream SIZE spin|sleep [PORT SECONDS]. Without a port it listens.
 */

#include <errno.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "peer.h"

#define MOST_ROUND_TRIPS (4 << 20)

/* A message's first byte. */
enum kind { TIMED, CHECKED, TALLY, KINDS };

/* It fits the smallest message, so both counts wrap. */
struct tally {
    uint32_t kind : 8, messages : 24, cpu_us;
};
#define MESSAGES_MASK 0xffffff

size_t size;
bool spins;
static bool echoes;
static uint8_t *messages[KINDS];
static double round_trips[MOST_ROUND_TRIPS];

void fail(const char *what) {
    fprintf(stderr, "failed: %s (errno %d)\n", what, errno);
    exit(1);
}

/* Some processors copy at a third of their speed to and from where malloc starts a large block. */
uint8_t *allocate(size_t bytes) {
    void *memory;
    CHECK(!posix_memalign(&memory, 4096, bytes));
    return memory;
}

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static uint32_t cpu_us(void) {
    return (uint64_t)(seconds(CLOCK_PROCESS_CPUTIME_ID) * 1e6);
}

static void serve(void) {
    printf("%d\n", peer_listen());
    fflush(stdout);
    peer_accept();
    /* The benchmark kills this process once the connector has reported. */
    for (uint64_t count = 0;;) {
        const uint8_t *message = peer_receive();
        if (message[0] == TALLY) {
            struct tally tally = {TALLY, count & MESSAGES_MASK, cpu_us()};
            peer_send(memcpy(messages[TALLY], &tally, sizeof tally));
            continue;
        }
        CHECK(message[0] == TIMED || !memcmp(message, messages[CHECKED], size));
        count++;
        if (echoes) peer_send(message);
    }
}

/* Sends for `duration`, and returns how many messages that was. */
static uint64_t send_for(enum kind kind, double duration) {
    uint64_t count = 0;
    double end = seconds(CLOCK_MONOTONIC) + duration;
    for (;;) {
        double start = seconds(CLOCK_MONOTONIC);
        if (count > 0 && (start >= end || (echoes && count == MOST_ROUND_TRIPS))) return count;
        if (echoes) {
            peer_send(messages[kind]);
            const uint8_t *echo = peer_receive();
            round_trips[count++] = seconds(CLOCK_MONOTONIC) - start;
            CHECK(!memcmp(echo, messages[kind], size));
        } else {
            for (size_t sent = 0; sent < LARGE; sent += size, count++) peer_send(messages[kind]);
        }
    }
}

/* Waits until the listener has all `sent` messages, and returns both sides' processor time. */
static uint32_t settle(uint64_t sent) {
    struct tally tally;
    peer_send(messages[TALLY]);
    memcpy(&tally, peer_receive(), sizeof tally);
    CHECK(tally.kind == TALLY && tally.messages == (sent & MESSAGES_MASK));
    return tally.cpu_us + cpu_us();
}

static int ascending(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void measure(int port, double duration) {
    peer_connect(port);
    uint64_t warm_up = send_for(CHECKED, duration / 10);
    uint32_t cpu = settle(warm_up);
    double start = seconds(CLOCK_MONOTONIC);
    uint64_t count = send_for(TIMED, duration);
    cpu = settle(warm_up + count) - cpu;
    double rate = count / (seconds(CLOCK_MONOTONIC) - start);

    printf("{");
    if (echoes) {
        qsort(round_trips, count, sizeof *round_trips, ascending);
        printf("\"round_trip_us\":%f,", round_trips[count / 2] * 1e6);
        printf("\"round_trip_p99_us\":%f,", round_trips[count * 99 / 100] * 1e6);
    }
    settle(warm_up + count + send_for(CHECKED, 0));
    printf("\"messages_per_second\":%f,\"bytes_per_second\":%f,", rate, rate * size);
    printf("\"cpu_us_per_message\":%f}\n", (double)cpu / count);
}

int main(int count, char **arguments) {
    CHECK(count == 4 || count == 6);
    echoes = !strcmp(arguments[1], "latency");
    size = strtoul(arguments[2], NULL, 10);
    spins = !strcmp(arguments[3], "spin");
    CHECK(size >= sizeof(struct tally));
#ifdef M_MMAP_THRESHOLD
    /* A library that allocates each message then gets memory that is already mapped. */
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 256 << 20);
#endif
    for (enum kind kind = 0; kind < KINDS; kind++) {
        messages[kind] = allocate(size);
        for (size_t at = 0; at < size; at++) messages[kind][at] = at ? at % 251 : kind;
    }
    if (count == 4) serve();
    measure(atoi(arguments[4]), atof(arguments[5]));
    /* Exit handlers would pull the library from under its own threads. */
    fflush(stdout);
    _Exit(0);
}
