// The REPL's line editor, over libedit. lua/types/editor.lua describes each function.
#include <errno.h>
#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <string.h>
#include <unistd.h>

#include "host/base/memory.h"
#include "host/bind/bind.h"

enum { HISTORY_LINES = 1000 };
enum { EDITOR = 1, PROMPT, COMPLETE }; // the arguments of read

typedef struct {
    EditLine *line;
    History *history;
    char *history_path; // NULL when there is nowhere to keep it
    const char *prompt;
    lua_State *reader; // during a read, whose arguments are on its stack
} Editor;

static const HandleKind editor_kind;

static Editor *editor_of(EditLine *line) {
    void *editor;
    el_get(line, EL_CLIENTDATA, &editor);
    return editor;
}

static const char *current_prompt(EditLine *line) {
    return editor_of(line)->prompt;
}

static unsigned char complete(EditLine *line, int key) {
    (void)key;
    lua_State *L = editor_of(line)->reader;
    const LineInfo *typed = el_line(line);
    lua_settop(L, COMPLETE);
    lua_pushvalue(L, COMPLETE);
    lua_pushlstring(L, typed->buffer, typed->cursor - typed->buffer);
    if (lua_pcall(L, 1, 2, 0) != 0 || !lua_isstring(L, -2) || !lua_isstring(L, -1)) return CC_ERROR;
    const char *addition = lua_tostring(L, -2), *choices = lua_tostring(L, -1);
    if (!*choices) return el_insertstr(line, addition) == 0 ? CC_REFRESH : CC_ERROR;
    printf("\n%s", choices);
    return CC_REDISPLAY;
}

static void remember(Editor *editor, const char *text) {
    HistEvent event;
    if (!text[strspn(text, " \t")]) return;
    history(editor->history, &event, H_ENTER, text);
    if (editor->history_path) history(editor->history, &event, H_SAVE, editor->history_path);
}

static int editor_read(lua_State *L) {
    Editor *editor = bind_handle(L, EDITOR, &editor_kind);
    editor->prompt = luaL_checkstring(L, PROMPT);
    if (mbstowcs(NULL, editor->prompt, 0) == (size_t)-1)
        bind_raisef(L, "a prompt must be UTF-8"); // or libedit crashes
    luaL_checktype(L, COMPLETE, LUA_TFUNCTION);
    editor->reader = L;
    int count;
    const char *text = el_gets(editor->line, &count);
    if (!text) {
        lua_pushnil(L);
        lua_pushboolean(L, count < 0 && errno == EINTR);
        return 2;
    }
    lua_pushlstring(L, text, strcspn(text, "\n"));
    remember(editor, lua_tostring(L, -1));
    return 1;
}

static void editor_destroy(void *object) {
    Editor *editor = object;
    if (editor->line) el_end(editor->line);
    if (editor->history) history_end(editor->history);
    free(editor->history_path);
    free(editor);
}

static const luaL_Reg methods[] = {{"read", editor_read}, {0}};
static const HandleKind editor_kind = {"line editor", editor_destroy, methods};

static int editor_open(lua_State *L) {
    const char *history_path = luaL_optstring(L, 1, NULL);
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO)) return 0;
    // libedit drops the characters that the locale lacks, and containers often set none.
    setlocale(LC_CTYPE, "");
    if (strcmp(nl_langinfo(CODESET), "UTF-8") != 0) setlocale(LC_CTYPE, "C.UTF-8");

    void **slot = bind_new_handle(L, &editor_kind);
    Editor *editor = *slot = NEW(Editor, 1);
    editor->line = el_init("qhost", stdin, stdout, stderr);
    editor->history = history_init();
    if (!editor->line || !editor->history) bind_raisef(L, "can't start the line editor");

    HistEvent event;
    history(editor->history, &event, H_SETSIZE, HISTORY_LINES);
    history(editor->history, &event, H_SETUNIQUE, 1);
    if (history_path) {
        editor->history_path = string_copy(history_path);
        history(editor->history, &event, H_LOAD, history_path);
    }
    el_set(editor->line, EL_CLIENTDATA, editor);
    el_set(editor->line, EL_PROMPT, current_prompt);
    el_set(editor->line, EL_EDITOR, "emacs");
    el_set(editor->line, EL_SIGNAL, 1);
    el_set(editor->line, EL_HIST, history, editor->history);
    el_set(editor->line, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(editor->line, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(editor->line, EL_ADDFN, "complete", "Complete a name", complete);
    el_set(editor->line, EL_BIND, "^I", "complete", NULL);
    el_source(editor->line, NULL);
    return 1;
}

static int shows_output(lua_State *L) {
    lua_pushboolean(L, isatty(STDOUT_FILENO));
    return 1;
}

int bind_editor_module(lua_State *L) {
    return bind_push_module(L,
                            (const luaL_Reg[]){{"open", editor_open}, {"shows_output", shows_output}, {0}});
}
