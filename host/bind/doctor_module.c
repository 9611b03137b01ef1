// What `qhost doctor` asks of C. lua/types/doctor.lua describes each function.
#include <cJSON.h>
#include <curl/curl.h>
#include <string.h>

#include "host/bind/bind.h"
#include "host/device/device.h"
#include "host/dist/collectives.h"
#include "host/dist/fabric.h"
#include "host/dist/world.h"
#include "host/doctor/collectives.h"
#include "host/doctor/harness.h"

static void push_gpus(lua_State *L, int count) {
    lua_newtable(L);
    for (int i = 0; i < count; i++) {
        GpuFacts gpu = cuda_gpu_facts(i);
        lua_newtable(L);
        bind_set_string(L, "name", gpu.name);
        bind_set_number(L, "capability", gpu.capability);
        bind_set_number(L, "bytes", (double)gpu.bytes);
        lua_rawseti(L, -2, i + 1);
    }
}

static void set_library(lua_State *L, const char *name, const Collectives *library) {
    Error error;
    char version[256] = "";
    if (library->load(&error)) library->describe(version, sizeof version);
    if (*version) bind_set_string(L, name, version);
}

static int survey(lua_State *L) {
    CudaFacts cuda = cuda_facts();
    lua_newtable(L);
    bind_set_string(L, "curl", curl_version_info(CURLVERSION_NOW)->version);
    bind_set_string(L, "cjson", cJSON_Version());
    set_library(L, "nccl", &nccl_collectives);
    set_library(L, "mpi", &mpi_collectives);
    bind_set_string(L, "targets", cuda.targets);
    bind_set_number(L, "toolkit", cuda.toolkit);
    bind_set_number(L, "driver", cuda.driver);
    push_gpus(L, cuda.gpu_count);
    lua_setfield(L, -2, "gpus");
    return 1;
}

static void destroy(void *device) {
    device_close(device);
    free(device);
}

static const HandleKind device_handle;

static int open_device(lua_State *L) {
    const char *name = luaL_optstring(L, 1, NULL);
    if (name && strcmp(name, "cpu") != 0 && strcmp(name, "cuda") != 0)
        bind_raisef(L, "the device must be cpu or cuda");
    void **slot = bind_new_handle(L, &device_handle);
    Error error;
    if (!world_agree(device_open(*slot = NEW(Device, 1), name, &error), &error)) bind_raise(L, &error);
    return 1;
}

static Backend *backend_of(lua_State *L) {
    return ((Device *)bind_handle(L, 1, &device_handle))->backend;
}

static int describe(lua_State *L) {
    Backend *backend = backend_of(L);
    char why[256] = "";
    lua_newtable(L);
    bind_set_string(L, "device", backend->name);
    bind_set_string(L, "description", backend->description);
    if (backend->kernels) bind_set_string(L, "kernels", backend->kernels);
    if (backend->cublas_version) bind_set_number(L, "cublas", backend->cublas_version);
    bind_set_string(L, "w4a4",
                    backend->ops->start_w4a4 ? backend->ops->start_w4a4(backend, why, sizeof why)
                                             : "emulated");
    const char *failure = backend->ops->wait(backend);
    if (failure || *why) bind_set_string(L, "w4a4_fault", failure ? failure : why);
    return 1;
}

// Each GPU is checked by one rank. With no GPU, the cases are only counted.
static int check_operations(lua_State *L) {
    Backend *backend = backend_of(L);
    const char *filter = luaL_checkstring(L, 2);
    char *text = NULL;
    size_t size = 0;
    CheckSession session = {backend->gpu_count && fabric_is_first_on_gpu(backend) ? backend : NULL, &filter,
                            1, open_memstream(&text, &size)};
    if (!session.report) bind_raisef(L, "out of host memory");
    run_all_cases(&session);
    fclose(session.report);
    Error error;
    bool passed =
        world_agree(!session.failures || FAIL(&error, "on rank %d\n%s", world_rank(), text), &error);
    free(text);
    lua_pushinteger(L, session.cases);
    lua_pushstring(L, passed ? NULL : error.message);
    return 2;
}

static int check_all_ranks(lua_State *L) {
    Error error;
    lua_pushstring(L, check_collectives(backend_of(L), 0, &error) ? NULL : error.message);
    return 1;
}

static int time_all_ranks(lua_State *L) {
    Backend *backend = backend_of(L);
    CollectiveKind kind = luaL_checkoption(L, 2, NULL, COLLECTIVE_NAMES);
    double seconds;
    Error error;
    if (!time_collective(&seconds, backend, kind, bind_integer(L, 3, "bytes", 1, INT32_MAX), &error))
        bind_raise(L, &error);
    lua_pushnumber(L, seconds);
    return 1;
}

static const HandleKind device_handle = {"device", destroy,
                                         (const luaL_Reg[]){{"describe", describe},
                                                            {"check_operations", check_operations},
                                                            {"check_collectives", check_all_ranks},
                                                            {"time_collective", time_all_ranks},
                                                            {0}}};

int bind_doctor_module(lua_State *L) {
    return bind_push_module(L, (const luaL_Reg[]){{"survey", survey}, {"open", open_device}, {0}});
}
