/* A TCP socket and nothing else: no headers, no acknowledgements, no replay.
 *
 * Small messages are gathered into one write, and each read takes all that there is.
 */

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "peer.h"

static int stream;
static uint8_t *output, *input;
static size_t gathered, input_size, filled, taken;

static struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static void prepare(void) {
    CHECK(!setsockopt(stream, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)));
    input_size = size < LARGE ? 4 * LARGE / size * size : size;
    input = allocate(input_size);
    output = allocate(LARGE);
}

int peer_listen(void) {
    struct sockaddr_in address = loopback(0);
    stream = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!bind(stream, (void *)&address, sizeof address) && !listen(stream, 1));
    CHECK(!getsockname(stream, (void *)&address, &(socklen_t){sizeof address}));
    return ntohs(address.sin_port);
}

void peer_accept(void) {
    stream = accept(stream, NULL, NULL);
    prepare();
}

void peer_connect(int port) {
    struct sockaddr_in address = loopback(port);
    stream = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(!connect(stream, (void *)&address, sizeof address));
    prepare();
}

static void write_all(const uint8_t *bytes, size_t count) {
    while (count > 0) {
        ssize_t written = send(stream, bytes, count, spins ? MSG_DONTWAIT : 0);
        CHECK(written > 0 || errno == EAGAIN);
        if (written > 0) bytes += written, count -= written;
    }
}

static void flush(void) {
    write_all(output, gathered);
    gathered = 0;
}

void peer_send(const uint8_t *message) {
    if (size >= LARGE) {
        write_all(message, size);
        return;
    }
    if (gathered + size > LARGE) flush();
    memcpy(output + gathered, message, size);
    gathered += size;
}

const uint8_t *peer_receive(void) {
    flush();
    if (taken == filled) taken = filled = 0;
    while (filled - taken < size) {
        ssize_t count = recv(stream, input + filled, input_size - filled, spins ? MSG_DONTWAIT : 0);
        if (count == 0) _Exit(0);
        CHECK(count > 0 || errno == EAGAIN);
        if (count > 0) filled += count;
    }
    taken += size;
    return input + taken - size;
}
