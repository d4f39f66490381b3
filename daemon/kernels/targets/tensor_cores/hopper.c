#include "daemon/kernels/targets/tensor_cores/hopper.h"

#include <ctype.h>
#include <string.h>

#define TARGET ".target sm_90"
#define LENGTH(literal) (sizeof(literal) - 1)

static size_t rewrite(const unsigned char *binary, size_t size, unsigned char *rewritten) {
    const unsigned char *target = memmem(binary, size, TARGET, LENGTH(TARGET));
    size_t head = target ? (size_t)(target - binary) + LENGTH(TARGET) : size;
    if (head == size || isalnum(binary[head]))
        return 0;
    memcpy(rewritten, binary, head);
    rewritten[head] = 'a';
    memcpy(rewritten + head + 1, binary + head, size - head);

    bool marked = false;
    unsigned char *end = rewritten + size + 1, *at = rewritten;
    while ((at = memmem(at, (size_t)(end - at), HOPPER_MARKER, LENGTH(HOPPER_MARKER)))) {
        memset(at, ' ', LENGTH(HOPPER_MARKER));
        marked = true;
    }
    return marked ? size + 1 : 0;
}

const struct binary_rewrite hopper_rewrite = {
    .marker = HOPPER_MARKER, .purpose = "wgmma", .extra_bytes = 1, .apply = rewrite};
