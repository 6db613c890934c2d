/* The roles of fan_in.rs on ZeroMQ's PUSH and PULL sockets.
 *
 * Usage: peer SENDERS SIZE EACH [ADDRESS SENDER]. Without an address it receives.
 */

#define ZMQ_BUILD_DRAFT_API
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#define CHECK(condition) ((condition) ? (void)0 : (fputs("failed: " #condition "\n", stderr), exit(1)))
#define LARGE (64 << 10)

struct header {
    uint32_t sender, number;
};

static uint32_t senders, each;
static int size;

/* With the settings that are fastest for one sender. */
static void *open_socket(int type) {
    void *socket = zmq_socket(zmq_ctx_new(), type);
    int high_water = size < LARGE ? 8192 : 8;
    CHECK(socket && !zmq_setsockopt(socket, ZMQ_SNDHWM, &high_water, sizeof(int)));
    CHECK(!zmq_setsockopt(socket, ZMQ_RCVHWM, &high_water, sizeof(int)));
#ifdef ZMQ_IN_BATCH_SIZE
    zmq_setsockopt(socket, ZMQ_IN_BATCH_SIZE, &(int){LARGE}, sizeof(int));
    zmq_setsockopt(socket, ZMQ_OUT_BATCH_SIZE, &(int){LARGE}, sizeof(int));
#endif
    return socket;
}

static void receive(void) {
    char address[64];
    void *socket = open_socket(ZMQ_PULL);
    uint32_t *next = calloc(senders, sizeof *next);
    CHECK(!zmq_bind(socket, "tcp://127.0.0.1:*"));
    CHECK(!zmq_getsockopt(socket, ZMQ_LAST_ENDPOINT, address, &(size_t){sizeof address}));
    printf("\"%s\"\n", address);
    zmq_msg_t message;
    zmq_msg_init(&message);
    for (uint32_t left = senders * each; left > 0; left--) {
        struct header header;
        CHECK(zmq_msg_recv(&message, socket, 0) == size);
        memcpy(&header, zmq_msg_data(&message), sizeof header);
        CHECK(header.sender < senders && header.number == next[header.sender]++);
    }
    puts("null");
}

static void send_all(const char *address, uint32_t sender) {
    char line[16];
    void *socket = open_socket(ZMQ_PUSH);
    struct header *message = calloc(1, size);
    /* The socket then has room only once it is connected. */
    CHECK(!zmq_setsockopt(socket, ZMQ_IMMEDIATE, &(int){1}, sizeof(int)));
    CHECK(!zmq_connect(socket, address));
    CHECK(zmq_poll(&(zmq_pollitem_t){.socket = socket, .events = ZMQ_POLLOUT}, 1, 60000) == 1);
    puts("null");
    CHECK(fgets(line, sizeof line, stdin));
    for (message->sender = sender; message->number < each; message->number++)
        CHECK(zmq_send(socket, message, size, 0) == size);
    /* The benchmark ends this process once the receiver has everything. */
    CHECK(fgets(line, sizeof line, stdin));
}

int main(int count, char **arguments) {
    CHECK(count == 4 || count == 6);
    senders = atoi(arguments[1]), size = atoi(arguments[2]), each = atoi(arguments[3]);
    setlinebuf(stdout);
    if (count == 4)
        receive();
    else
        send_all(arguments[4], atoi(arguments[5]));
    _Exit(0);
}
