/* The engine file's own entries in the safetensors metadata. docs/file-format.md specifies them. */
#ifndef RUSH_ENGINE_FORMAT_H
#define RUSH_ENGINE_FORMAT_H

#include <stdbool.h>
#include <string.h>

#define FORMAT_VERSION "1"

#define KEY_PREFIX "rushlight."
#define KEY_FORMAT KEY_PREFIX "format"
#define KEY_WRITER KEY_PREFIX "version"
#define KEY_HEADER_CHECKSUM KEY_PREFIX "header_checksum"
#define KEY_TENSOR_CHECKSUMS KEY_PREFIX "tensor_checksums"
#define KEY_SIGNATURE KEY_PREFIX "signature"
#define KEY_GRAPH KEY_PREFIX "graph"

static inline bool key_is_reserved(const char *key) {
    return strncmp(key, KEY_PREFIX, strlen(KEY_PREFIX)) == 0;
}

#endif
