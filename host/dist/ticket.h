// How a ticket reaches the other ranks: as text in their environment, or in a file that only its owner reads.
#pragma once

#include "host/dist/link.h"

enum { TICKET_TEXT_SIZE = 2 * sizeof(Ticket) + 1 };

void ticket_format(char text[TICKET_TEXT_SIZE], const Ticket *ticket);
bool ticket_parse(Ticket *ticket, const char *text);

bool ticket_write(const Ticket *ticket, const char *path, Error *error);
bool ticket_read(Ticket *ticket, const char *path); // false unless it is whole, and this user's
