/* The CUDA back end is a library of its own, so that one build runs with or without a GPU. */
#include "backend/backend.h"
#include "base/file.h"

#include <dlfcn.h>

typedef isb_status (*open_fn)(const char *version, int32_t index, isb_device **out, isb_error *err);

static const char library_name[] = "libisobatch-cuda.so";

/* Beside this code's own file; in a statically linked program, on its library path. */
static void *load_library(void)
{
    Dl_info self;
    isb_path path;
    const char *slash = dladdr(library_name, &self) ? strrchr(self.dli_fname, '/') : NULL;
    if (slash &&
        isb_path_format(&path, NULL, "%.*s/%s", (int)(slash - self.dli_fname), self.dli_fname,
                        library_name) == ISB_OK &&
        isb_path_exists(path.text))
        return dlopen(path.text, RTLD_NOW | RTLD_LOCAL);
    return dlopen(library_name, RTLD_NOW | RTLD_LOCAL);
}

isb_status isb_cuda_open(int32_t index, isb_device **out, isb_error *err)
{
    *out = NULL;
    /* Never closed: the CUDA runtime does not survive being unloaded. */
    void *library = load_library();
    void *symbol = library ? dlsym(library, "isb_cuda_library_open") : NULL;
    if (!symbol)
        return isb_fail(err, ISB_NOT_FOUND,
                        "cuda:%d: the CUDA back end is not installed; it is built where nvcc is "
                        "found (%s)",
                        index, dlerror());
    open_fn open_device = NULL;
    memcpy(&open_device, &symbol, sizeof open_device);
    return open_device(ISB_VERSION, index, out, err);
}
