/* The tables of functions by which ONNX Runtime knows a plugin: a factory for the library, a
 * provider for each session, and one for each fused node.
 *
 * To the runtime we are a provider on the CPU, with no allocator or stream of our own: tensors come
 * and go in the host's memory, and only the daemon knows the device. */
#include "client/provider/claim.h"
#include "client/provider/run.h"

static const char provider_name[] = "GpufuseExecutionProvider";

struct factory {
    OrtEpFactory base;
    struct host host;
};

struct provider {
    OrtEp base;
    struct host host;
    struct link link;
    bool has_compiled;
};

/* A fused node */

static OrtStatus *node_create_state(OrtNodeComputeInfo *node, OrtNodeComputeContext *context,
                                    void **state) {
    (void)context;
    *state = node;
    return NULL;
}

static OrtStatus *node_compute(OrtNodeComputeInfo *node, void *state, OrtKernelContext *context) {
    (void)state;
    struct partition *partition = (struct partition *)node;
    struct gpufuse_error error;
    return partition_run(partition, context, &error) ? NULL : host_failure(partition->host, &error);
}

static void node_release_state(OrtNodeComputeInfo *node, void *state) {
    (void)node, (void)state;
}

/* A session's provider */

static const char *provider_get_name(const OrtEp *base) {
    (void)base;
    return provider_name;
}

static OrtStatus *provider_claim(OrtEp *base, const OrtGraph *graph,
                                 OrtEpGraphSupportInfo *support) {
    struct provider *provider = (struct provider *)base;
    struct gpufuse_error error;
    if (provider->has_compiled && provider->host.version < FIRST_VERSION_OF_MANY_GRAPHS) {
        host_say(&provider->host, ORT_LOGGING_LEVEL_WARNING,
                 "gpufuse takes nodes of only one of a model's graphs before ONNX Runtime 1.%d",
                 FIRST_VERSION_OF_MANY_GRAPHS);
        return NULL;
    }
    return graph_claim(&provider->host, &provider->link, graph, support, &error)
               ? NULL
               : host_failure(&provider->host, &error);
}

static void provider_release_nodes(OrtEp *base, OrtNodeComputeInfo **nodes, size_t count) {
    (void)base;
    for (size_t i = 0; i < count; i++) {
        partition_free((struct partition *)nodes[i]);
        nodes[i] = NULL;
    }
}

static OrtStatus *provider_compile(OrtEp *base, const OrtGraph **graphs, const OrtNode **fused,
                                   size_t count, OrtNodeComputeInfo **nodes, OrtNode **saved) {
    (void)saved;
    struct provider *provider = (struct provider *)base;
    struct gpufuse_error error;
    for (size_t i = 0; i < count; i++) {
        struct partition *partition =
            partition_create(&provider->host, &provider->link, graphs[i], fused[i], &error);
        if (!partition) {
            provider_release_nodes(base, nodes, i);
            return host_failure(&provider->host, &error);
        }
        partition->base = (OrtNodeComputeInfo){.ort_version_supported = HOST_VERSION,
                                               .CreateState = node_create_state,
                                               .Compute = node_compute,
                                               .ReleaseState = node_release_state};
        nodes[i] = &partition->base;
        provider->has_compiled = true;
    }
    return NULL;
}

/* The factory */

static const char *factory_get_name(const OrtEpFactory *base) {
    (void)base;
    return provider_name;
}

static const char *factory_get_vendor(const OrtEpFactory *base) {
    (void)base;
    return "gpufuse";
}

static uint32_t factory_get_vendor_id(const OrtEpFactory *base) {
    (void)base;
    return 0;
}

static const char *factory_get_version(const OrtEpFactory *base) {
    (void)base;
    return GPUFUSE_VERSION;
}

static OrtStatus *factory_list_devices(OrtEpFactory *base, const OrtHardwareDevice *const *hardware,
                                       size_t hardware_count, OrtEpDevice **devices, size_t most,
                                       size_t *count) {
    const OrtApi *api = ((struct factory *)base)->host.api;
    *count = 0;
    for (size_t i = 0; most > 0 && i < hardware_count; i++) {
        if (api->HardwareDevice_Type(hardware[i]) != OrtHardwareDeviceType_CPU)
            continue;
        OrtStatus *status = api->GetEpApi()->CreateEpDevice(base, hardware[i], NULL, NULL, devices);
        *count = status == NULL;
        return status;
    }
    return NULL;
}

static void factory_release_provider(OrtEpFactory *base, OrtEp *provider) {
    (void)base;
    if (provider)
        link_close(&((struct provider *)provider)->link);
    free(provider);
}

static OrtStatus *factory_create_provider(OrtEpFactory *base,
                                          const OrtHardwareDevice *const *hardware,
                                          const OrtKeyValuePairs *const *metadata, size_t count,
                                          const OrtSessionOptions *options, const OrtLogger *logger,
                                          OrtEp **result) {
    (void)hardware, (void)metadata, (void)count;
    struct host host = ((struct factory *)base)->host;
    host.logger = logger;
    struct gpufuse_error error;
    struct provider *provider = malloc(sizeof *provider);
    if (!provider) {
        error_out_of_memory(&error);
        return host_failure(&host, &error);
    }
    *provider = (struct provider){.base = {.ort_version_supported = HOST_VERSION,
                                           .GetName = provider_get_name,
                                           .GetCapability = provider_claim,
                                           .Compile = provider_compile,
                                           .ReleaseNodeComputeInfos = provider_release_nodes},
                                  .host = host};
    if (!link_open(&provider->link, &host, options, &error)) {
        factory_release_provider(base, &provider->base);
        return host_failure(&host, &error);
    }
    *result = &provider->base;
    return NULL;
}

static OrtStatus *factory_create_allocator(OrtEpFactory *base, const OrtMemoryInfo *memory,
                                           const OrtKeyValuePairs *options,
                                           OrtAllocator **allocator) {
    (void)base, (void)memory, (void)options;
    *allocator = NULL;
    return NULL;
}

static OrtStatus *factory_create_transfer(OrtEpFactory *base, OrtDataTransferImpl **transfer) {
    (void)base;
    *transfer = NULL;
    return NULL;
}

static bool factory_has_streams(const OrtEpFactory *base) {
    (void)base;
    return false;
}

/* The runtime finds these two by their names. */

GPUFUSE_API OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *runtime,
                                         const OrtLogger *logger, OrtEpFactory **factories,
                                         size_t most, size_t *count);
GPUFUSE_API OrtStatus *ReleaseEpFactory(OrtEpFactory *factory);

OrtStatus *CreateEpFactories(const char *name, const OrtApiBase *runtime, const OrtLogger *logger,
                             OrtEpFactory **factories, size_t most, size_t *count) {
    (void)name;
    const OrtApi *api = runtime->GetApi(HOST_VERSION);
    if (!api)
        return runtime->GetApi(1)->CreateStatus(ORT_FAIL,
                                                "gpufuse needs ONNX Runtime 1.23 or later");
    struct factory *factory = most > 0 ? malloc(sizeof *factory) : NULL;
    if (!factory)
        return api->CreateStatus(ORT_FAIL, "gpufuse: there is no room for a factory");
    *factory = (struct factory){.base = {.ort_version_supported = HOST_VERSION,
                                         .GetName = factory_get_name,
                                         .GetVendor = factory_get_vendor,
                                         .GetVendorId = factory_get_vendor_id,
                                         .GetVersion = factory_get_version,
                                         .GetSupportedDevices = factory_list_devices,
                                         .CreateEp = factory_create_provider,
                                         .ReleaseEp = factory_release_provider,
                                         .CreateAllocator = factory_create_allocator,
                                         .CreateDataTransfer = factory_create_transfer,
                                         .IsStreamAware = factory_has_streams},
                                .host = {.api = api, .logger = logger}};
    factory->host.version = strtol(runtime->GetVersionString() + strlen("1."), NULL, 10);
    factories[0] = &factory->base;
    *count = 1;
    return NULL;
}

OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) {
    free(factory);
    return NULL;
}
