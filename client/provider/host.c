#include "client/provider/host.h"

bool host_succeeded(const struct host *host, OrtStatus *status, struct gpufuse_error *error) {
    if (!status)
        return true;
    error_set(error, GPUFUSE_ERROR_SYSTEM, "%s", host->api->GetErrorMessage(status));
    host->api->ReleaseStatus(status);
    return false;
}

/* Never ORT_EP_FAIL, upon which Python's session would drop the provider for good. */
OrtStatus *host_failure(const struct host *host, struct gpufuse_error *error) {
    bool is_callers = error->code == GPUFUSE_ERROR_INVALID || error->code == GPUFUSE_ERROR_INDEX;
    error_prefix(error, "gpufuse");
    return host->api->CreateStatus(is_callers ? ORT_INVALID_ARGUMENT : ORT_FAIL, error->message);
}

void host_say(const struct host *host, OrtLoggingLevel level, const char *format, ...) {
    struct gpufuse_error text;
    va_list arguments;
    va_start(arguments, format);
    error_set_list(&text, GPUFUSE_OK, format, arguments);
    va_end(arguments);
    HOST_CALL(host, NULL, Logger_LogMessage, host->logger, level, text.message, "gpufuse", 0,
              "provider");
}

bool host_tensor_read(const struct host *host, const OrtValue *value, struct host_tensor *tensor,
                      struct gpufuse_error *error) {
    OrtTensorTypeAndShapeInfo *info;
    size_t rank = 0;
    *tensor = (struct host_tensor){0};
    if (!HOST_CALL(host, error, GetTensorTypeAndShape, value, &info))
        return false;
    bool described = HOST_CALL(host, error, GetTensorElementType, info, &tensor->type) &&
                     HOST_CALL(host, error, GetDimensionsCount, info, &rank) &&
                     (rank <= GPUFUSE_MAX_RANK ||
                      error_set(error, GPUFUSE_ERROR_UNSUPPORTED,
                                "a tensor has at most %d axes, not %zu", GPUFUSE_MAX_RANK, rank)) &&
                     HOST_CALL(host, error, GetDimensions, info, tensor->shape.dims, rank);
    host->api->ReleaseTensorTypeAndShapeInfo(info);
    tensor->shape.rank = (int)rank;
    if (!described || tensor->type == ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING)
        return described;
    return HOST_CALL(host, error, GetTensorSizeInBytes, value, &tensor->size) &&
           HOST_CALL(host, error, GetTensorData, value, &tensor->data);
}
