/* ZeroMQ, on PAIR sockets. */

#define ZMQ_BUILD_DRAFT_API
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zmq.h>

#include "peer.h"

static void *pair;
static zmq_msg_t received;

static int set(int option, int value) {
    return zmq_setsockopt(pair, option, &value, sizeof value);
}

static void prepare(void) {
    CHECK(pair = zmq_socket(zmq_ctx_new(), ZMQ_PAIR));
    /* Deeper queues are slower, and so are shallower ones. */
    int high_water = size < LARGE ? 8192 : 8;
    CHECK(!set(ZMQ_SNDHWM, high_water) && !set(ZMQ_RCVHWM, high_water));
#ifdef ZMQ_IN_BATCH_SIZE
    /* A library built without the draft options refuses these, and keeps its 8 KiB. */
    if (size < LARGE) set(ZMQ_IN_BATCH_SIZE, LARGE), set(ZMQ_OUT_BATCH_SIZE, LARGE);
#endif
    zmq_msg_init(&received);
}

/* With CURVE both sides have the same key pair, which costs no less than two would. */
static void encrypt(int listens) {
#ifdef CURVE
    char secret[] = "0123456789012345678901234567890123456789", public[41];
    CHECK(!zmq_curve_public(public, secret) && !set(ZMQ_CURVE_SERVER, listens));
    CHECK(!zmq_setsockopt(pair, ZMQ_CURVE_SECRETKEY, secret, sizeof secret));
    if (listens) return;
    CHECK(!zmq_setsockopt(pair, ZMQ_CURVE_PUBLICKEY, public, sizeof public));
    CHECK(!zmq_setsockopt(pair, ZMQ_CURVE_SERVERKEY, public, sizeof public));
#endif
    (void)listens;
}

int peer_listen(void) {
    char address[64];
    prepare();
    encrypt(1);
    CHECK(!zmq_bind(pair, "tcp://127.0.0.1:*"));
    CHECK(!zmq_getsockopt(pair, ZMQ_LAST_ENDPOINT, address, &(size_t){sizeof address}));
    return atoi(strrchr(address, ':') + 1);
}

void peer_accept(void) {}

void peer_connect(int port) {
    char address[64];
    prepare();
    encrypt(0);
    snprintf(address, sizeof address, "tcp://127.0.0.1:%d", port);
    CHECK(!zmq_connect(pair, address));
}

/* A small message is copied, as Ferrow copies it. An echo and a large message are not. */
void peer_send(const uint8_t *message) {
    if (message == zmq_msg_data(&received))
        CHECK(zmq_msg_send(&received, pair, 0) == (int)size);
    else if (size < LARGE)
        CHECK(zmq_send(pair, message, size, 0) == (int)size);
    else
        CHECK(zmq_send_const(pair, message, size, 0) == (int)size);
}

const uint8_t *peer_receive(void) {
    CHECK(zmq_msg_recv(&received, pair, 0) == (int)size);
    return zmq_msg_data(&received);
}
