/* The loops of `ferrow perf`, over another library, with the same lines of JSON as output.
 *
 * Usage: peer latency|stream|loans SIZE spin|sleep [PORT SECONDS]. Without a port it listens.
 */

#include <errno.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "peer.h"

#define MOST_ROUND_TRIPS (4 << 20)

/* A message's first byte. */
enum kind { TIMED, CHECKED, TALLY, KINDS };
/* Every byte of a timed loan is this bit, and the low bits of its number. */
#define LOAN 0x80

/* It fits the smallest message, so both counts wrap. */
struct tally {
    uint32_t kind : 8, messages : 24, cpu_us;
};
#define MESSAGES_MASK 0xffffff

size_t size;
bool spins;
static bool echoes, lends;
static uint8_t *messages[KINDS];
static float round_trips[MOST_ROUND_TRIPS];
static uint64_t sent;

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

/* The cycle counter, which is what `ferrow perf` and ucx_perftest read. */
static uint64_t ticks(void) {
#if defined __x86_64__
    return __builtin_ia32_rdtsc();
#elif defined __aarch64__
    uint64_t count;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(count));
    return count;
#else
    return seconds(CLOCK_MONOTONIC) * 1e9;
#endif
}

/* It is measured from the first call on, so each answer is more exact than the last. */
static double ticks_per_second(void) {
    static double first_seconds;
    static uint64_t first_ticks;
    if (!first_ticks) first_seconds = seconds(CLOCK_MONOTONIC), first_ticks = ticks(), usleep(2000);
    return (ticks() - first_ticks) / (seconds(CLOCK_MONOTONIC) - first_seconds);
}

/* Reads every byte, as `ferrow perf --loan` does. */
static bool repeats(const uint8_t *message, uint8_t expected) {
    uint8_t wrong = 0;
    for (size_t at = 0; at < size; at++) wrong |= message[at] ^ expected;
    return !wrong;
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
        if (message[0] & LOAN)
            CHECK(repeats(message, count | LOAN));
        else
            CHECK(message[0] == TIMED || !memcmp(message, messages[CHECKED], size));
        count++;
        if (echoes) peer_send(message);
    }
}

/* Sends for `duration`, and returns how many messages that was. The clock is read once between two
 * round trips, so their times leave nothing out. */
static uint64_t send_for(enum kind kind, double duration) {
    uint64_t length = duration * ticks_per_second();
    uint64_t first = sent, before = ticks(), end = before + length;
    for (;;) {
        size_t bytes = 0;
        do {
            bool is_loan = lends && kind == TIMED;
            peer_send(is_loan ? memset(peer_loan(), (uint8_t)sent | LOAN, size) : messages[kind]);
            sent++;
        } while (!echoes && (bytes += size) < LARGE);
        if (echoes) {
            const uint8_t *echo = peer_receive();
            /* Or the compiler could leave out a copy whose bytes are not read. */
            __asm__ volatile("" : : "r"(echo) : "memory");
            CHECK(echo[0] == kind && (kind == TIMED || !memcmp(echo, messages[kind], size)));
        }
        uint64_t now = ticks(), count = sent - first;
        if (echoes) round_trips[count - 1] = now - before;
        if (now >= end || (echoes && count == MOST_ROUND_TRIPS)) return count;
        before = now;
    }
}

/* Waits until the listener has all that was sent, and returns both sides' processor time. */
static uint32_t settle(void) {
    struct tally tally;
    peer_send(messages[TALLY]);
    memcpy(&tally, peer_receive(), sizeof tally);
    CHECK(tally.kind == TALLY && tally.messages == (sent & MESSAGES_MASK));
    return tally.cpu_us + cpu_us();
}

static int ascending(const void *left, const void *right) {
    float a = *(const float *)left, b = *(const float *)right;
    return (a > b) - (a < b);
}

static void measure(int port, double duration) {
    peer_connect(port);
    send_for(CHECKED, duration / 10);
    uint32_t cpu = settle();
    double start = seconds(CLOCK_MONOTONIC);
    uint64_t count = send_for(TIMED, duration);
    cpu = settle() - cpu;
    double rate = count / (seconds(CLOCK_MONOTONIC) - start);

    printf("{");
    if (echoes) {
        double micros = 1e6 / ticks_per_second();
        qsort(round_trips, count, sizeof *round_trips, ascending);
        printf("\"round_trip_us\":%f,", round_trips[count / 2] * micros);
        printf("\"round_trip_p99_us\":%f,", round_trips[count * 99 / 100] * micros);
    }
    send_for(CHECKED, 0);
    settle();
    printf("\"messages_per_second\":%f,\"bytes_per_second\":%f,", rate, rate * size);
    printf("\"cpu_us_per_message\":%f}\n", (double)cpu / count);
}

int main(int count, char **arguments) {
    CHECK(count == 4 || count == 6);
    echoes = !strcmp(arguments[1], "latency");
    lends = !strcmp(arguments[1], "loans");
    CHECK(!lends || peer_loan);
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
