/* What loops.c needs of a messaging library. Any failure ends the process. */

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The bytes in every message. */
extern size_t size;
/* Whether to poll instead of sleeping. */
extern bool spins;

/* From this size on, a message is lent to a library that can send without a copy. */
#define LARGE (64 << 10)

/* Listens on 127.0.0.1, and returns the port. Over shared memory the sides meet at names that
 * start with $PEER_NAME, which the benchmark removes, and the port means nothing. */
int peer_listen(void);
void peer_accept(void);
void peer_connect(int port);
/* A large message stays unchanged until the other side has it. */
void peer_send(const uint8_t *message);
/* The message is valid until the next call. */
const uint8_t *peer_receive(void);
/* Only where the library has loans: a buffer to fill, and then to pass to `peer_send`. */
__attribute__((weak)) uint8_t *peer_loan(void);

/* Memory that starts on a page. */
uint8_t *allocate(size_t bytes);
_Noreturn void fail(const char *what);
#define CHECK(condition) ((condition) ? (void)0 : fail(#condition))
