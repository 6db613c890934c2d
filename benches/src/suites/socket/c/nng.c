/* NNG, on pair0 sockets. It owns the memory of what it sends, so every send is a copy. */

#include <nng/nng.h>
#include <nng/protocol/pair0/pair.h>
#include <stdio.h>

#include "peer.h"

static nng_socket pair;
static nng_msg *received;

static void prepare(void) {
    /* 8,192 messages is the deepest queue that it allows. */
    int depth = size < LARGE ? 8192 : 8;
    CHECK(!nng_pair0_open(&pair));
    CHECK(!nng_socket_set_int(pair, NNG_OPT_SENDBUF, depth));
    CHECK(!nng_socket_set_int(pair, NNG_OPT_RECVBUF, depth));
    CHECK(!nng_socket_set_size(pair, NNG_OPT_RECVMAXSZ, 0));
}

int peer_listen(void) {
    nng_listener listener;
    int port;
    prepare();
    CHECK(!nng_listen(pair, "tcp://127.0.0.1:0", &listener, 0));
    CHECK(!nng_listener_get_int(listener, NNG_OPT_TCP_BOUND_PORT, &port));
    return port;
}

void peer_accept(void) {}

void peer_connect(int port) {
    char address[64];
    prepare();
    snprintf(address, sizeof address, "tcp://127.0.0.1:%d", port);
    CHECK(!nng_dial(pair, address, NULL, 0));
}

void peer_send(const uint8_t *message) {
    CHECK(!nng_send(pair, (void *)message, size, 0));
}

const uint8_t *peer_receive(void) {
    if (received) nng_msg_free(received);
    CHECK(!nng_recvmsg(pair, &received, 0) && nng_msg_len(received) == size);
    return nng_msg_body(received);
}
