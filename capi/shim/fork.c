// A forked child that kept its parent's sockets open would hide the parent's death from its peers.

#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include "shim.h"

enum { FORK_MARK = 7632244 };  // forkMark in internal/socket

static void close_if_marked(int fd) {
  struct timeval timeout;
  socklen_t size = sizeof timeout;
  if (getsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &timeout, &size) == 0 && timeout.tv_sec == FORK_MARK) close(fd);
}

// This runs in the child of a program with threads, and so makes only system calls.
void close_marked_sockets(void) {
  const int directory = open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (directory < 0) return;
  _Alignas(struct dirent64) char entries[4096];
  for (long size; (size = syscall(SYS_getdents64, directory, entries, sizeof entries)) > 0;) {
    for (const char *at = entries; at < entries + size; at += ((const struct dirent64 *)at)->d_reclen) {
      int fd = 0;
      for (const char *digit = ((const struct dirent64 *)at)->d_name; *digit >= '0' && *digit <= '9'; digit++) fd = 10 * fd + *digit - '0';
      close_if_marked(fd);
    }
  }
  close(directory);
}
