// TCP connections between rank 0 and the others, and the ticket that admits a rank to its job.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "host/base/error.h"

enum { SECRET_SIZE = 16, MAX_ADDRESSES = 16 };

typedef struct {
    uint8_t knock[SECRET_SIZE], welcome[SECRET_SIZE]; // what a rank says, and what rank 0 answers
    uint32_t addresses[MAX_ADDRESSES];                // rank 0's, up to a zero; IPv4 in network order
    uint16_t port;
} Ticket;

typedef enum { CHANNEL_CALLS, CHANNEL_BACKGROUND, CHANNEL_WATCH, CHANNEL_COUNT } Channel;

// Who is at the other end of a link.
typedef struct {
    int32_t rank, channel, process;
    char host[64];
} Caller;

// Listens on loopback, or with `spans_nodes` on every interface, and makes a new ticket. -1 on failure.
int link_listen(Ticket *ticket, bool spans_nodes, Error *error);
// The next link, or -1 if none came within a moment or its caller had no ticket.
int link_accept(Caller *caller, int listener, const Ticket *ticket);
// -1 if rank 0 answers at none of its addresses.
int link_connect(const Ticket *ticket, int rank, Channel channel);

// False once the other end is gone. Both are safe in a signal handler.
bool link_send(int link, const void *bytes, size_t size);
bool link_receive(int link, void *bytes, size_t size);
