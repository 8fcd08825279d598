// Turns a C function into a handler for XLA's foreign function interface (FFI), and gives it
// scratch memory.

#include <setjmp.h>
#include <stdatomic.h>

#include "xla/ffi/api/c_api.h"

typedef struct {
  float *data;  // NULL for an array that is left out or empty
  const int64_t *shape;
  long size;
} Array;

// `in` and `out` are the arrays of the call in Python, and `options` are its integers.
typedef void Kernel(const Array *in, const Array *out, const int64_t *options);

enum { MOST_ARRAYS = 8, WORKSPACES = 64 };

// A running kernel holds one workspace. Its memory is kept, so that the pages stay mapped.
typedef struct {
  _Alignas(64) atomic_flag is_held;
  char *memory;
  size_t size, used;
  jmp_buf when_full;
} Workspace;

static Workspace workspaces[WORKSPACES];
static _Thread_local Workspace *workspace;

// Returns memory that is aligned to a cache line. It lasts until the kernel returns, or until the
// end of the nearest block that begins with `TEMPORARY`.
static void *scratch(size_t bytes) {
  size_t start = workspace->used;
  workspace->used += (bytes + 63) / 64 * 64;
  if (workspace->used > workspace->size) longjmp(workspace->when_full, 1);
  return workspace->memory + start;
}

static void release_scratch(const size_t *mark) { workspace->used = *mark; }

#define TEMPORARY __attribute__((cleanup(release_scratch), unused)) size_t mark = workspace->used

// Runs a kernel, again with a larger workspace whenever that was too small. Returns its success.
static bool run(Kernel *kernel, const Array *in, const Array *out, const int64_t *options) {
  // A thread tries its last workspace first, because that one is in its cache.
  for (long n = 0; !workspace || atomic_flag_test_and_set(&workspace->is_held); n++) {
    workspace = workspaces + n % WORKSPACES;
  }
  if (setjmp(workspace->when_full)) {
    free(workspace->memory);
    workspace->memory = aligned_alloc(64, 2 * workspace->used);
    workspace->size = workspace->memory ? 2 * workspace->used : 0;
    if (!workspace->memory) return atomic_flag_clear(&workspace->is_held), false;
  }
  workspace->used = 0;
  kernel(in, out, options);
  return atomic_flag_clear(&workspace->is_held), true;
}

static Array array_of(const XLA_FFI_Buffer *buffer) {
  long size = 1;
  for (int axis = 0; axis < buffer->rank; axis++) size *= buffer->dims[axis];
  return (Array){size ? buffer->data : NULL, buffer->dims, size};
}

static XLA_FFI_Error *handle(XLA_FFI_CallFrame *frame, Kernel *kernel) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
    metadata->api_version = (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL,
                                                  XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return NULL;
  }
  Array in[MOST_ARRAYS] = {0}, out[MOST_ARRAYS] = {0};
  for (int n = 0; n < frame->args.size; n++) in[n] = array_of(frame->args.args[n]);
  for (int n = 0; n < frame->rets.size; n++) out[n] = array_of(frame->rets.rets[n]);
  if (run(kernel, in, out, ((XLA_FFI_Array *)frame->attrs.attrs[0])->data)) return NULL;
  XLA_FFI_Error_Create_Args error = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, NULL, "Out of memory",
                                     XLA_FFI_Error_Code_RESOURCE_EXHAUSTED};
  return frame->api->XLA_FFI_Error_Create(&error);
}

#define KERNEL(name)                                                                     \
  static Kernel name##_kernel;                                                           \
  XLA_FFI_Error *name(XLA_FFI_CallFrame *frame) { return handle(frame, name##_kernel); } \
  static void name##_kernel(const Array *in, const Array *out, const int64_t *options)
