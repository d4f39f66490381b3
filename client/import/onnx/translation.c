#include "client/import/onnx/translation.h"

#include "proto/error.h"

#include <inttypes.h>

enum { NEWEST_OPSET = 29 };

void translation_append(struct translation *translation, json_t *list, json_t *value) {
    translation->broken |= json_array_append_new(list, value) != 0;
}

void translation_set(struct translation *translation, json_t *map, const char *key, json_t *value) {
    translation->broken |= json_object_set_new(map, key, value) != 0;
}

void translation_lack(struct translation *translation, const char *format, ...) {
    struct gpufuse_error text;
    va_list arguments;
    va_start(arguments, format);
    error_set_list(&text, GPUFUSE_OK, format, arguments);
    va_end(arguments);
    translation_set(translation, translation->missing, text.message, json_null());
}

bool translation_refuse(const struct translation *translation) {
    char list[768] = ""; /* leaves room in the message for the file's name */
    size_t length = 0;
    size_t left = json_object_size(translation->missing);
    for (void *at = json_object_iter(translation->missing); at;
         at = json_object_iter_next(translation->missing, at), left--) {
        const char *item = json_object_iter_key(at);
        if (length + strlen(item) + 2 >= sizeof list)
            return error_set(translation->error, GPUFUSE_ERROR_UNSUPPORTED,
                             "cannot run this model without: %s and %zu more", list, left);
        length += (size_t)sprintf(list + length, "%s%s", length ? ", " : "", item);
    }
    return error_set(translation->error, GPUFUSE_ERROR_UNSUPPORTED,
                     "cannot run this model without: %s", list);
}

bool domain_is_standard(const char *domain) {
    return !domain || !*domain || strcmp(domain, "ai.onnx") == 0;
}

void translation_choose_opset(struct translation *translation,
                              Onnx__OperatorSetIdProto *const *imports, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (domain_is_standard(imports[i]->domain))
            translation->opset = imports[i]->version;
    }
    if (translation->opset < 1 || translation->opset > NEWEST_OPSET)
        translation_lack(translation, "opset %" PRId64 " (the newest known is %d)",
                         translation->opset, NEWEST_OPSET);
}
