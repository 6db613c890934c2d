/* Ferrow through its C interface, whose header comes before this. */

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "peer.h"

static ferrow_endpoint *endpoint;
static ferrow_connection *connection;
static ferrow_message *received;

int peer_listen(void) {
    char address[256];
    CHECK(!ferrow_endpoint_new(NULL, &endpoint));
    CHECK(!ferrow_listen(endpoint, "tcp://127.0.0.1:0", address, sizeof address));
    return atoi(strrchr(address, ':') + 1);
}

void peer_accept(void) {
    ferrow_event event;
    CHECK(!ferrow_next_event(endpoint, -1, &event));
    connection = event.connection;
}

void peer_connect(int port) {
    char address[64];
    snprintf(address, sizeof address, "tcp://127.0.0.1:%d", port);
    CHECK(!ferrow_endpoint_new(NULL, &endpoint) && !ferrow_connect(endpoint, address, -1, &connection));
}

void peer_send(const uint8_t *message) {
    CHECK(!ferrow_send(connection, 0, message, size, -1));
}

const uint8_t *peer_receive(void) {
    ferrow_message_free(received);
    CHECK(!ferrow_recv(connection, -1, &received));
    return ferrow_message_data(received);
}
