// Ferrow's transports and cache, for C and C++. cbindgen generates this file from the crate ferrow-c.
//
// - A pointer that you pass is NULL or valid: text ends with a zero, a buffer has the size that you give,
//   and an object has not been freed. NULL where it is not allowed is FERROW_INVALID.
// - A call keeps no pointer of yours. An object that it gives you is yours to free, in any order. If the
//   call fails, `*out` is NULL. Freeing NULL does nothing.
// - Threads may share any object but a cache or a loan.
// - A timeout is in milliseconds. 0 never sleeps, and a negative one never passes.

#ifndef FERROW_H
#define FERROW_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// How a call ended. After any but `FERROW_OK`, `ferrow_last_error` says more.
typedef enum ferrow_status {
  // It worked.
  FERROW_OK = 0,
  // Its timeout passed. It had no effect, and may be made again.
  FERROW_TIMED_OUT = 1,
  // The connection was closed in good order, and has no more messages.
  FERROW_CLOSED = 2,
  // The connection is over for another reason, or never opened.
  FERROW_ENDED = 3,
  // An argument is wrong, or past a limit.
  FERROW_INVALID = 4,
  // The cache or the row is not there.
  FERROW_NOT_FOUND = 5,
  // Anything else.
  FERROW_FAILED = 6,
} ferrow_status;

// What has happened to an endpoint.
typedef enum ferrow_event_kind {
  // A client has been accepted.
  FERROW_EVENT_CONNECTED = 0,
  // A message has come.
  FERROW_EVENT_MESSAGE = 1,
  // A client has gone, after all its messages. `ferrow_recv` on its connection says how.
  FERROW_EVENT_ENDED = 2,
} ferrow_event_kind;

// An open cache. Unlike the other objects, it is for one thread at a time.
typedef struct ferrow_cache ferrow_cache;

// A handle to an open connection.
typedef struct ferrow_connection ferrow_connection;

// Listens, and makes connections. It has a thread of its own, and is of no use in a forked child.
typedef struct ferrow_endpoint ferrow_endpoint;

// A buffer to fill and then send. On shared memory it is not copied.
typedef struct ferrow_loan ferrow_loan;

// A tag and a payload, which never change.
typedef struct ferrow_message ferrow_message;

// Sends each message to all who have subscribed to its topic.
typedef struct ferrow_publisher ferrow_publisher;

// Memory that peers reach with `ferrow_read` and `ferrow_write`.
typedef struct ferrow_region ferrow_region;

// One row. On the server's machine it is a view of the shared pages.
typedef struct ferrow_row ferrow_row;

// What `ferrow_next_event` gives. Free both of its objects.
typedef struct ferrow_event {
  // What has happened.
  enum ferrow_event_kind kind;
  // A new handle to the connection.
  struct ferrow_connection *connection;
  // The message, or NULL.
  struct ferrow_message *message;
} ferrow_event;

// What a peer needs to reach a region. Send it like any other bytes.
typedef struct ferrow_region_handle {
  // They mean nothing to you.
  uint8_t bytes[32];
} ferrow_region_handle;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Opens the cache `name` of the default session. `servers` is an address, a pool's with commas
// between, or NULL for `FERROW_SERVER` or else the local server.
// `fingerprint` and `secret` may be NULL.
enum ferrow_status ferrow_cache_open(const char *servers,
                                     const char *secret,
                                     const char *name,
                                     const char *fingerprint,
                                     struct ferrow_cache **out);

// Its rows stay valid.
void ferrow_cache_free(struct ferrow_cache *cache);

// How many rows the cache has now.
enum ferrow_status ferrow_cache_rows(struct ferrow_cache *cache, uint64_t *rows);

// Copies the rows of `count` ids into `out`, end to end. Unless it is NULL, `written` gets how
// many bytes they took.
enum ferrow_status ferrow_cache_gather(struct ferrow_cache *cache,
                                       const uint64_t *ids,
                                       size_t count,
                                       void *out,
                                       size_t out_size,
                                       size_t *written);

// One row.
enum ferrow_status ferrow_cache_get(struct ferrow_cache *cache,
                                    uint64_t id,
                                    struct ferrow_row **out);

// The bytes of the column `name`, or of the whole row if that is NULL, until the row is freed.
// `size` gets how many they are. It returns NULL if there is no such column.
const void *ferrow_row_data(const struct ferrow_row *row, const char *name, size_t *size);

// Lets go of the row.
void ferrow_row_free(struct ferrow_row *row);

// Freeing the last handle closes a connection that you made, but not one that was accepted.
void ferrow_connection_free(struct ferrow_connection *connection);

// A number that is the same for all handles to the connection, and for no other of its endpoint.
uint64_t ferrow_connection_id(const struct ferrow_connection *connection);

// Queues a copy of `size` bytes, and waits only if the queue is full.
enum ferrow_status ferrow_send(const struct ferrow_connection *connection,
                               uint64_t tag,
                               const void *data,
                               size_t size,
                               int timeout_ms);

// Likewise, without copying a large payload. The message stays yours, to send again or to free.
enum ferrow_status ferrow_send_message(const struct ferrow_connection *connection,
                                       const struct ferrow_message *message,
                                       int timeout_ms);

// Waits for the connection's next message.
enum ferrow_status ferrow_recv(const struct ferrow_connection *connection,
                               int timeout_ms,
                               struct ferrow_message **out);

// Likewise, but leaves a loan on shared memory where it lies. That trusts its sender, a process of
// the same user, not to change it.
enum ferrow_status ferrow_recv_in_place(const struct ferrow_connection *connection,
                                        int timeout_ms,
                                        struct ferrow_message **out);

// Delivers what is queued and ends the connection. It fails unless everything has arrived.
enum ferrow_status ferrow_close(const struct ferrow_connection *connection, int timeout_ms);

// Makes an endpoint. With a `secret`, which may be NULL, peers must prove it and traffic is
// encrypted. Without one it listens only within this machine.
enum ferrow_status ferrow_endpoint_new(const char *secret, struct ferrow_endpoint **out);

// Freeing the last object of an endpoint closes its connections, and waits up to 10 s for what is
// queued.
void ferrow_endpoint_free(struct ferrow_endpoint *endpoint);

// Accepts whoever is admitted at `address`. Unless `bound_size` is 0, `bound` gets the address as
// it was bound, for which 256 bytes are enough.
enum ferrow_status ferrow_listen(const struct ferrow_endpoint *endpoint,
                                 const char *address,
                                 char *bound,
                                 size_t bound_size);

// Connects to `address`, and waits until it is accepted.
enum ferrow_status ferrow_connect(const struct ferrow_endpoint *endpoint,
                                  const char *address,
                                  int timeout_ms,
                                  struct ferrow_connection **out);

// A descriptor for your own event loop, or -1 for NULL. Whenever it is readable, call
// `ferrow_next_event` with a timeout of 0 until that times out. Do not read or close it.
//
// The messages of connections that you make after this call come as events too.
int ferrow_endpoint_descriptor(const struct ferrow_endpoint *endpoint);

// Waits until a client comes or goes, or a message arrives. Calls from Rust or Python are failed.
enum ferrow_status ferrow_next_event(const struct ferrow_endpoint *endpoint,
                                     int timeout_ms,
                                     struct ferrow_event *event);

// The payload, until the message is freed. It is aligned to 8 bytes, and to 64 from 4 KiB on.
const void *ferrow_message_data(const struct ferrow_message *message);

// The bytes of the payload.
size_t ferrow_message_size(const struct ferrow_message *message);

// The tag, a number that means nothing to the transport.
uint64_t ferrow_message_tag(const struct ferrow_message *message);

// Sends of it that are queued go on.
void ferrow_message_free(struct ferrow_message *message);

// Lends `size` bytes, which may hold what an earlier loan held.
enum ferrow_status ferrow_loan_new(const struct ferrow_endpoint *endpoint,
                                   size_t size,
                                   struct ferrow_loan **out);

// The buffer, which may be written until the loan becomes a message.
void *ferrow_loan_data(struct ferrow_loan *loan);

// Frees the loan, and returns a message that has its buffer. That is also how to give one back.
struct ferrow_message *ferrow_loan_into_message(struct ferrow_loan *loan, uint64_t tag);

// Makes a region of `size` zeros, which peers may read, and write if it is `writable`.
enum ferrow_status ferrow_region_new(const struct ferrow_endpoint *endpoint,
                                     size_t size,
                                     bool writable,
                                     struct ferrow_region **out);

// Its memory, which this process may always read and write.
void *ferrow_region_data(const struct ferrow_region *region);

// Its handle.
struct ferrow_region_handle ferrow_region_get_handle(const struct ferrow_region *region);

// Waits until no peer can reach the region, and frees it.
void ferrow_region_free(struct ferrow_region *region);

// Reads `size` bytes of the peer's region, as the payload of a message.
enum ferrow_status ferrow_read(const struct ferrow_connection *connection,
                               const struct ferrow_region_handle *region,
                               uint64_t offset,
                               size_t size,
                               struct ferrow_message **out);

// Writes `size` bytes into the peer's region, and waits until they are there.
enum ferrow_status ferrow_write(const struct ferrow_connection *connection,
                                const struct ferrow_region_handle *region,
                                uint64_t offset,
                                const void *data,
                                size_t size);

// Why this thread's last call failed. The text stays until its next call fails.
const char *ferrow_last_error(void);

// Starts to accept subscribers, wherever the endpoint listens.
enum ferrow_status ferrow_publisher_new(const struct ferrow_endpoint *endpoint,
                                        struct ferrow_publisher **out);

// Waits until there are at least `count` subscribers.
enum ferrow_status ferrow_wait_for_subscribers(const struct ferrow_publisher *publisher,
                                               size_t count,
                                               int timeout_ms);

// It waits while a subscriber that holds the publisher has a full queue. The message stays yours.
enum ferrow_status ferrow_publish(const struct ferrow_publisher *publisher,
                                  const char *topic,
                                  const struct ferrow_message *message,
                                  int timeout_ms);

// Delivers what is queued, for at most 10 s, and ends every subscription.
void ferrow_publisher_free(struct ferrow_publisher *publisher);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* FERROW_H */
