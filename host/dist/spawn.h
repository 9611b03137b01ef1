// The processes behind --ranks. The one that the user started stays rank 0, and so keeps its terminal, its
// signals and its exit status.
//
// MPI joins only ranks that mpirun started. So mpirun starts a stand-in for rank 0 along with the others,
// which hands over the variables that tell MPI who it is.
#pragma once

#include "host/dist/link.h"

#define TICKET_VARIABLE "QHOST_JOB_TICKET"
#define RANK_VARIABLE "QHOST_JOB_RANK"
#define SIZE_VARIABLE "QHOST_JOB_SIZE"

bool spawn_directly(const Ticket *ticket, int size, Error *error);
bool spawn_through_mpirun(const Ticket *ticket, int size, Error *error);

// The two ends of the hand-over. The stand-in lives until the link closes.
_Noreturn void spawn_stand_in(int link);
bool spawn_replace_stand_in(int link, Error *error);

bool spawn_has_failed(void); // whether a process that was started has ended already

// Both return once the processes have ended, and do nothing if none were started.
void spawn_reap(void);
void spawn_stop(void); // ends those that don't leave within a moment; safe in a signal handler

// The same, from a fork of this process, so that the caller can exit at once.
void spawn_stop_after_exit(void);
