/* ZeroMQ as a contender of topics.rs: an XPUB socket that waits and does not drop. */

#define ZMQ_BUILD_DRAFT_API
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>
#include <zmq.h>

#define CHECK(claim) ((claim) ? (void)0 : (fprintf(stderr, "failed: %s\n", #claim), exit(1)))

static void *socket;

static int set(int option, int value) {
    return zmq_setsockopt(socket, option, &value, sizeof value);
}

static double seconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int arguments, char **argument) {
    int count = atoi(argument[2]), publishes = arguments == 3;
    /* The topic is the first byte, which saves a frame. */
    unsigned char message[1 + 64];
    char address[64];
    CHECK(socket = zmq_socket(zmq_ctx_new(), publishes ? ZMQ_XPUB : ZMQ_SUB));
    CHECK(!set(ZMQ_SNDHWM, 8192) && !set(ZMQ_RCVHWM, 8192));
#ifdef ZMQ_IN_BATCH_SIZE
    set(ZMQ_IN_BATCH_SIZE, 65536), set(ZMQ_OUT_BATCH_SIZE, 65536);
#endif
    if (publishes) {
        CHECK(!set(ZMQ_XPUB_NODROP, 1) && !set(ZMQ_XPUB_VERBOSE, 1) && !zmq_bind(socket, "tcp://127.0.0.1:*"));
        CHECK(!zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, address, &(size_t){sizeof address}));
        puts(address), fflush(stdout);
        for (int subscribers = 0; subscribers < 3; subscribers++) CHECK(zmq_recv(socket, message, 2, 0) == 2);
    } else {
        CHECK(!zmq_setsockopt(socket, ZMQ_SUBSCRIBE, "t", 1) && !zmq_connect(socket, argument[3]));
    }
    double start = 0, cpu = 0;
    for (int number = 0; number < count; number++) {
        if (publishes) {
            message[0] = 't', memset(message + 1, number, 64);
            CHECK(zmq_send(socket, message, sizeof message, 0) == sizeof message);
        } else {
            CHECK(zmq_recv(socket, message, sizeof message, 0) == sizeof message && message[64] == (number & 255));
        }
        if (!number) start = seconds(CLOCK_MONOTONIC), cpu = seconds(CLOCK_PROCESS_CPUTIME_ID);
    }
    printf("[%f,%f]\n", seconds(CLOCK_MONOTONIC) - start, (seconds(CLOCK_PROCESS_CPUTIME_ID) - cpu) * 1e6);
    fflush(stdout);
    pause();
}
