# Run by every build: fails if a file includes a folder that its own may not depend on.
# Each rule is a folder under src/, then what it may include besides itself. The first that fits a
# file is its rule, and an entry may be a single header.
set(interface "backend/[a-z0-9_]+[.]h") # the back ends' shared headers, but not their folders
set(rules
    "base"
    "json base"
    "formats base json"
    "text base json formats"
    "grammar base json text/tokenizer.h"
    "hub base json formats"
    "backend/cpu base ${interface}"
    "backend/cuda base ${interface}"
    "backend base"
    "ops base ${interface}"
    "model/weights base json formats ${interface} model/config.h"
    "model/layers base json ${interface} model/(weights|builder.h)"
    "model/families base json model/(layers|builder.h)"
    "model base json formats text grammar/rulebook.h hub ${interface}"
    "engine base text/stream.h grammar/matcher.h backend/(sampling|step).h model/(forward|cache|model).h"
    "answers base/buffer.h json"
    "requests json answers"
    "app/base json requests"
    "app/openai base/(names|utf8).h json answers requests app/base"
    "app/jobs json answers requests app/(base|openai)"
    "app/server json answers requests app/(base|openai)"
    "app/cli base/buffer.h json answers requests app")

file(GLOB_RECURSE files RELATIVE ${SOURCES} ${SOURCES}/*.[ch] ${SOURCES}/*.cu ${SOURCES}/*.cuh)
foreach(file ${files})
    set(allowed "")
    foreach(rule ${rules})
        string(REGEX MATCH "^[^ ]+" folder "${rule}")
        if(NOT allowed AND file MATCHES "^${folder}/")
            string(REPLACE " " "|" allowed "${rule}")
        endif()
    endforeach()
    if(NOT allowed)
        message(SEND_ERROR "src/${file} lies in a folder that has no rule")
    endif()
    file(STRINGS ${SOURCES}/${file} lines REGEX "^#include [\"<]")
    foreach(line ${lines})
        string(REGEX REPLACE "^#include .([^\">]*).*" "\\1" header "${line}")
        if(line MATCHES "^#include <" AND NOT EXISTS ${SOURCES}/${header})
            continue()
        endif()
        if(allowed AND NOT header MATCHES "^(${allowed})(/[a-z0-9_/]+\\.(h|cuh))?$")
            message(SEND_ERROR "src/${file} may not have: ${line}")
        endif()
    endforeach()
endforeach()
