// Lends a run its workspace. A CUDA graph holds addresses, so a small one is kept from run to run, and all the engines
// that share an allocator share it. A large one goes back to the allocator each time.

#include <stdlib.h>

#include "engine.h"

enum { MOST_KEPT_BYTES = 128 << 20 };

struct Workspace {
  int64_t allocation;
  size_t size_bytes;
  void *stream, *event;  // Of its last run, which may still be going on.
  bool taken, captured;
  Workspace* next;
};

struct Pool {
  const void* allocator_info;  // Each node has an allocator of its own, but those of one arena describe it by one object.
  size_t users;
  Workspace* workspaces;
  Pool* next;
};

static Pool* pools;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

Pool* join_pool(Node* node) {
  const void* info = node->allocator->Info(node->allocator);
  pthread_mutex_lock(&lock);
  Pool* pool = pools;
  while (pool && pool->allocator_info != info) pool = pool->next;
  if (!pool && (pool = calloc(1, sizeof(Pool)))) {
    *pool = (Pool){.allocator_info = info, .next = pools};
    pools = pool;
  }
  if (pool) ++pool->users;
  pthread_mutex_unlock(&lock);
  return pool;
}

static void empty(Workspace* workspace, const Node* node) {
  if (!workspace->size_bytes) return;
  node->gpu->cuEventSynchronize(workspace->event);
  node->allocator->Free(node->allocator, (void*)workspace->allocation);
  workspace->size_bytes = 0;
}

void leave_pool(Pool* pool, const Node* node) {
  pthread_mutex_lock(&lock);
  const bool is_last = !--pool->users;
  Pool** link = &pools;
  while (*link != pool) link = &(*link)->next;
  if (is_last) *link = pool->next;
  pthread_mutex_unlock(&lock);
  if (!is_last) return;
  for (Workspace *each = pool->workspaces, *next; each; each = next) {
    next = each->next;
    empty(each, node);
    node->gpu->cuEventDestroy(each->event);
    free(each);
  }
  free(pool);
}

// Work on one stream is in order, so its last workspace is free at once. That of another is free when its run has ended.
static Workspace* take(const Call* call, size_t size_bytes, bool capturing) {
  const Gpu* gpu = call->node->gpu;
  Pool* pool = call->node->engine->pool;
  Workspace* found = NULL;
  pthread_mutex_lock(&lock);
  for (Workspace* each = pool->workspaces; each && !found; each = each->next) {
    const bool can_serve = each->size_bytes >= size_bytes || !(each->captured || capturing);
    if (!each->taken && each->stream == call->stream && can_serve) found = each;
  }
  for (Workspace* each = pool->workspaces; each && !found && !capturing; each = each->next) {
    if (!each->taken && !each->captured && !gpu->cuEventQuery(each->event)) found = each;
  }
  void* event;
  if (!found && !capturing && !gpu->cuEventCreate(&event, EVENT_WITHOUT_TIMING)) {
    if ((found = malloc(sizeof(Workspace)))) {
      *found = (Workspace){.event = event, .next = pool->workspaces};
      pool->workspaces = found;
    } else {
      gpu->cuEventDestroy(event);
    }
  }
  if (found) {
    found->taken = true;
    found->captured |= capturing;
    found->stream = call->stream;
  }
  pthread_mutex_unlock(&lock);
  return found;
}

static void give_back(Workspace* workspace) {
  pthread_mutex_lock(&lock);
  workspace->taken = false;
  pthread_mutex_unlock(&lock);
}

static bool lend(Lease* lease, int64_t allocation, size_t size_bytes) {
  lease->address = (allocation + PLACEMENT - 1) & -PLACEMENT;
  lease->size_bytes = allocation == -1 ? 0 : size_bytes;
  return allocation != -1;
}

bool lease_workspace(Call* call, Lease* lease, size_t size_bytes, bool capturing) {
  if (size_bytes <= lease->size_bytes) return true;
  if (lease->kept) give_back(lease->kept);
  Workspace* kept = lease->kept = size_bytes <= MOST_KEPT_BYTES ? take(call, size_bytes, capturing) : NULL;
  if (!kept) return lend(lease, bridge_scratch(call, size_bytes + PLACEMENT), size_bytes);
  if (kept->size_bytes < size_bytes) {
    // Growing makes every graph on it useless, so it grows by half at least.
    const size_t ample = kept->size_bytes + kept->size_bytes / 2, wanted = ample > size_bytes ? ample : size_bytes;
    empty(kept, call->node);
    if ((kept->allocation = allocate(call, wanted + PLACEMENT)) != -1) kept->size_bytes = wanted;
  }
  return lend(lease, kept->allocation, kept->size_bytes);
}

void end_lease(Call* call, const Lease* lease, bool capturing) {
  if (!lease->kept) return;
  const Gpu* gpu = call->node->gpu;
  if (!capturing && gpu->cuEventRecord(lease->kept->event, call->stream)) gpu->cuStreamSynchronize(call->stream);
  give_back(lease->kept);
}
