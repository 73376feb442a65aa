/* The Python types around the scanner, on the stable ABI. _json_c.pyi documents them. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "cross.h"
#include "headers.h"
#include "scanner.h"
#include "whole.h"

typedef struct {
    PyObject_HEAD
    Program program;
    /* For the calls that scan whole documents. They run no Python, so one is enough. */
    Scanner scanner;
    int64_t *spare_tally;
} ProgramObject;

typedef struct {
    PyObject_HEAD
    PyObject *program, *chunk; /* kept alive for the pointers in `scanner` */
    Py_buffer tally;
    Scanner scanner;
} ScannerObject;

typedef struct {
    PyObject *program_type;
} ModuleState;

static void free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static bool require(bool condition, const char *what)
{
    if (!condition && !PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "%s is out of range", what);
    return condition;
}

static bool is_index(int64_t value, size_t count)
{
    return require(value >= 0 && (uint64_t)value < count, "an index");
}

static void *allocate(size_t count, size_t size)
{
    void *memory = PyMem_Calloc(count ? count : 1, size);
    return memory ? memory : PyErr_NoMemory();
}

/* Program */

static bool read_slots(const Program *program, PyObject *tuple, Slots *into)
{
    into->count = (size_t)PyTuple_Size(tuple);
    if (!(into->slots = allocate(into->count, sizeof(int))))
        return false;
    for (size_t i = 0; i < into->count; i++) {
        long slot = PyLong_AsLong(PyTuple_GetItem(tuple, (Py_ssize_t)i));
        if (!is_index(slot, program->slot_count))
            return false;
        into->slots[i] = (int)slot;
    }
    return true;
}

static bool read_keys(const Program *program, PyObject *tuple, Node *node)
{
    size_t count = (size_t)PyTuple_Size(tuple);
    if (!(node->keys = allocate(count, sizeof(Key))))
        return false;
    while (node->key_count < count) {
        PyObject *pair = PyTuple_GetItem(tuple, (Py_ssize_t)node->key_count);
        Key *key = &node->keys[node->key_count++];
        const char *text;
        Py_ssize_t length;
        if (!PyArg_ParseTuple(pair, "y#i", &text, &length, &key->node) ||
            !is_index(key->node, program->node_count) ||
            !(key->text = allocate((size_t)length, 1)))
            return false;
        key->length = (size_t)length;
        memcpy(key->text, text, key->length);
    }
    return true;
}

static bool read_node(const Program *program, PyObject *tuple, Node *node)
{
    PyObject *totals, *counts, *keys;
    size_t slots = program->slot_count, nodes = program->node_count;
    return PyArg_ParseTuple(tuple, "ipiiiiiiO!O!O!", &node->shapes, &node->watched,
                            &node->bytes_cap, &node->chars_cap, &node->json_cap, &node->items_cap,
                            &node->item, &node->other_key, &PyTuple_Type, &totals, &PyTuple_Type,
                            &counts, &PyTuple_Type, &keys) &&
           is_index(node->bytes_cap, slots) && is_index(node->chars_cap, slots) &&
           is_index(node->json_cap, slots) && is_index(node->items_cap, slots) &&
           is_index(node->item, nodes) && is_index(node->other_key, nodes) &&
           read_slots(program, totals, &node->totals) &&
           read_slots(program, counts, &node->counts) && read_keys(program, keys, node);
}

static bool read_program(Program *program, PyObject *args)
{
    PyObject *nodes, *maxima;
    int key_room, vectors;
    if (!PyArg_ParseTuple(args, "O!O!ii", &PyTuple_Type, &nodes, &PyTuple_Type, &maxima,
                          &key_room, &vectors) ||
        !require(key_room >= KEY_SHOWN, "key_room") ||
        !require(vectors >= WORDS && vectors <= best_vectors(), "vectors") ||
        !require(PyTuple_Size(nodes) > 0 && PyTuple_Size(maxima) >= FIXED_SLOTS, "a length"))
        return false;
    program->key_room = (size_t)key_room, program->vectors = vectors;
    program->slot_count = (size_t)PyTuple_Size(maxima);
    if (!(program->maxima = allocate(program->slot_count, sizeof(int64_t))) ||
        !(program->nodes = allocate((size_t)PyTuple_Size(nodes), sizeof(Node))))
        return false;
    program->node_count = (size_t)PyTuple_Size(nodes);
    for (size_t i = 0; i < program->slot_count; i++) {
        int64_t most = PyLong_AsLongLong(PyTuple_GetItem(maxima, (Py_ssize_t)i));
        if (!require(most >= 0 && most <= UNLIMITED, "a maximum"))
            return false;
        program->maxima[i] = most;
    }
    for (size_t i = 0; i < program->node_count; i++)
        if (!read_node(program, PyTuple_GetItem(nodes, (Py_ssize_t)i), &program->nodes[i]))
            return false;
    return true;
}

static bool start_program(ProgramObject *self, PyObject *args)
{
    return read_program(&self->program, args) &&
           (self->spare_tally = allocate(self->program.slot_count, sizeof(int64_t))) &&
           (scanner_init(&self->scanner, &self->program, self->spare_tally, 0) || PyErr_NoMemory());
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !start_program((ProgramObject *)self, args))
        Py_CLEAR(self);
    return self;
}

static void program_dealloc(PyObject *self)
{
    Program *program = &((ProgramObject *)self)->program;
    for (size_t i = 0; i < program->node_count; i++) {
        Node *node = &program->nodes[i];
        for (size_t k = 0; k < node->key_count; k++)
            PyMem_Free(node->keys[k].text);
        PyMem_Free(node->keys);
        PyMem_Free(node->totals.slots);
        PyMem_Free(node->counts.slots);
    }
    PyMem_Free(program->nodes);
    PyMem_Free(program->maxima);
    PyMem_Free(((ProgramObject *)self)->spare_tally);
    scanner_free(&((ProgramObject *)self)->scanner);
    free_object(self);
}

/* Scanner */

static bool is_tally(const Program *program, const Py_buffer *tally)
{
    bool whole = (size_t)tally->len == program->slot_count * sizeof(int64_t);
    return require(whole && (uintptr_t)tally->buf % sizeof(int64_t) == 0, "the tally");
}

static bool start_scanner(ScannerObject *self, const ModuleState *state, PyObject *args)
{
    PyObject *owner, *tally;
    int node;
    if (!PyArg_ParseTuple(args, "O!Oi", state->program_type, &owner, &tally, &node) ||
        PyObject_GetBuffer(tally, &self->tally, PyBUF_WRITABLE) < 0)
        return false;
    self->program = Py_NewRef(owner);
    const Program *program = &((ProgramObject *)owner)->program;
    if (!is_tally(program, &self->tally) || !is_index(node, program->node_count))
        return false;
    return scanner_init(&self->scanner, program, self->tally.buf, (size_t)node) || PyErr_NoMemory();
}

static PyObject *scanner_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *self = PyType_GenericAlloc(type, 0);
    if (self && !start_scanner((ScannerObject *)self, PyType_GetModuleState(type), args))
        Py_CLEAR(self);
    return self;
}

static void scanner_dealloc(PyObject *object)
{
    ScannerObject *self = (ScannerObject *)object;
    scanner_free(&self->scanner);
    PyBuffer_Release(&self->tally);
    Py_XDECREF(self->chunk);
    Py_XDECREF(self->program);
    free_object(object);
}

static PyObject *resume(PyObject *self, PyObject *Py_UNUSED(nothing))
{
    Scanner *s = &((ScannerObject *)self)->scanner;
    int kind = scanner_run(s);
    if (kind == NOTHING) {
        /* Let the chunk go: the next one may be long in coming. */
        scanner_load(s, (const uint8_t *)"", 0);
        Py_CLEAR(((ScannerObject *)self)->chunk);
        Py_RETURN_NONE;
    }
    if (kind == NO_MEMORY)
        return PyErr_NoMemory();
    return Py_BuildValue("iLi", kind, (long long)s->event.offset, s->event.index);
}

static PyObject *feed(PyObject *object, PyObject *chunk)
{
    ScannerObject *self = (ScannerObject *)object;
    char *data;
    Py_ssize_t length;
    if (PyBytes_AsStringAndSize(chunk, &data, &length) < 0)
        return NULL;
    PyObject *previous = self->chunk;
    self->chunk = Py_NewRef(chunk);
    scanner_load(&self->scanner, (const uint8_t *)data, (size_t)length);
    Py_XDECREF(previous);
    return resume(object, NULL);
}

static PyObject *finish(PyObject *self, PyObject *Py_UNUSED(nothing))
{
    scanner_finish(&((ScannerObject *)self)->scanner);
    return resume(self, NULL);
}

static PyObject *jump(PyObject *self, PyObject *index)
{
    Scanner *s = &((ScannerObject *)self)->scanner;
    long node = PyLong_AsLong(index);
    if (!is_index(node, s->program->node_count))
        return NULL;
    if (s->state == VALUE)
        s->node = &s->program->nodes[node];
    Py_RETURN_NONE;
}

static PyObject *path(PyObject *self, PyObject *Py_UNUSED(nothing))
{
    const Scanner *s = &((ScannerObject *)self)->scanner;
    size_t length = s->event.depth < s->depth ? s->event.depth : s->depth;
    PyObject *steps = PyTuple_New((Py_ssize_t)length);
    for (size_t depth = 1; steps && depth <= length; depth++) {
        const Frame *frame = &s->frames[depth];
        const char *key = (const char *)s->keys + depth * s->program->key_room;
        size_t shown = frame->key_length < KEY_SHOWN ? frame->key_length : KEY_SHOWN;
        PyObject *step = frame->closer == '}' ? PyBytes_FromStringAndSize(key, (Py_ssize_t)shown)
                                              : PyLong_FromLongLong(frame->count - 1);
        if (!step || PyTuple_SetItem(steps, (Py_ssize_t)depth - 1, step) < 0)
            Py_CLEAR(steps);
    }
    return steps;
}

/* The quick way: one call each for a request's headers and for its body. */

static bool bytes_at(PyObject *pair, Py_ssize_t index, char **text, Py_ssize_t *length)
{
    PyObject *item = PyTuple_Check(pair) ? PyTuple_GetItem(pair, index) : PyList_GetItem(pair, index);
    return item && PyBytes_AsStringAndSize(item, text, length) == 0;
}

static PyObject *declares_little(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (!require(count == 2 && PyList_Check(args[0]), "an argument"))
        return NULL;
    int64_t most = PyLong_AsLongLong(args[1]);
    if (!require(most >= 0, "the size"))
        return NULL;
    for (Py_ssize_t i = 0, size = PyList_Size(args[0]); i < size; i++) {
        PyObject *pair = PyList_GetItem(args[0], i);
        char *name, *value;
        Py_ssize_t name_length, length;
        if (!bytes_at(pair, 0, &name, &name_length) || !bytes_at(pair, 1, &value, &length)) {
            PyErr_Clear(); /* it is some other kind of sequence, which an inspection can read */
            Py_RETURN_FALSE;
        }
        if (!allows_glance(name, (size_t)name_length, value, (size_t)length, most))
            Py_RETURN_FALSE;
    }
    Py_RETURN_TRUE;
}

static bool read_node_index(const Program *program, PyObject *given, size_t *node)
{
    long index = PyLong_AsLong(given);
    *node = (size_t)index;
    return is_index(index, program->node_count);
}

static PyObject *cost(PyObject *object, PyObject *const *args, Py_ssize_t count)
{
    ProgramObject *self = (ProgramObject *)object;
    char *data;
    Py_ssize_t length;
    size_t node;
    if (!require(count == 2 || count == 3, "the number of arguments") ||
        !read_node_index(&self->program, args[0], &node) || PyBytes_AsStringAndSize(args[1], &data, &length) < 0)
        return NULL;
    memset(self->spare_tally, 0, self->program.slot_count * sizeof(int64_t));
    scanner_restart(&self->scanner, self->spare_tally, node);
    if (!passes_rest(&self->scanner, (const uint8_t *)data, (size_t)length, NULL))
        Py_RETURN_NONE;
    if (count == 3) { /* The caller wants a copy of the tally. */
        Py_buffer tally;
        if (PyObject_GetBuffer(args[2], &tally, PyBUF_WRITABLE) < 0)
            return NULL;
        bool usable = is_tally(&self->program, &tally);
        if (usable)
            memcpy(tally.buf, self->spare_tally, self->program.slot_count * sizeof(int64_t));
        PyBuffer_Release(&tally);
        if (!usable)
            return NULL;
    }
    return PyLong_FromLongLong(json_cost(length, self->spare_tally));
}

static PyObject *as_list(const Spans *found)
{
    PyObject *list = PyList_New(3 * (Py_ssize_t)found->count);
    for (size_t i = 0; list && i < 3 * found->count; i++) {
        int64_t parts[] = {found->items[i / 3].node, found->items[i / 3].start, found->items[i / 3].end};
        PyObject *number = PyLong_FromLongLong(parts[i % 3]);
        if (!number || PyList_SetItem(list, (Py_ssize_t)i, number) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *spans(PyObject *object, PyObject *const *args, Py_ssize_t count)
{
    ProgramObject *self = (ProgramObject *)object;
    Scanner *s = &self->scanner;
    char *data;
    Py_ssize_t length;
    Py_buffer tally;
    size_t node;
    if (!require(count == 4, "the number of arguments") || !read_node_index(&self->program, args[1], &node) ||
        PyBytes_AsStringAndSize(args[2], &data, &length) < 0)
        return NULL;
    Py_ssize_t offset = PyLong_AsSsize_t(args[3]);
    if (!is_index(offset, (size_t)length + 1) || PyObject_GetBuffer(args[0], &tally, PyBUF_WRITABLE) < 0)
        return NULL;
    Spans found;
    found.count = 0;
    bool usable = is_tally(&self->program, &tally), passes = false;
    if (usable) {
        scanner_restart(s, tally.buf, 0);
        scanner_load(s, (const uint8_t *)data, (size_t)offset);
        passes = passes_loaded(s, &found) && s->state == VALUE;
        s->node = &self->program.nodes[node];
        passes = passes && passes_rest(s, (const uint8_t *)data + offset, (size_t)(length - offset), &found);
    }
    PyBuffer_Release(&tally);
    return !usable ? NULL : passes ? as_list(&found) : Py_NewRef(Py_None);
}

static PyObject *lines(PyObject *object, PyObject *args)
{
    ProgramObject *self = (ProgramObject *)object;
    Py_buffer tally, peaks;
    const char *data;
    Py_ssize_t length, start;
    long long max_line, most_records;
    int node;
    if (!PyArg_ParseTuple(args, "w*w*iy#nLL", &tally, &peaks, &node, &data, &length, &start, &max_line, &most_records))
        return NULL;
    Lines done = {0};
    bool usable = is_tally(&self->program, &tally) && is_tally(&self->program, &peaks) &&
                  is_index(node, self->program.node_count) && is_index(start, (size_t)length + 1);
    if (usable)
        done = cross_lines(&self->scanner, tally.buf, peaks.buf, self->spare_tally, (size_t)node,
                           (const uint8_t *)data + start, (size_t)(length - start), max_line, most_records);
    PyBuffer_Release(&tally);
    PyBuffer_Release(&peaks);
    return !usable ? NULL
                   : Py_BuildValue("LLLLL", (long long)done.bytes, (long long)done.lines, (long long)done.records,
                                   (long long)done.values, (long long)done.longest);
}

/* The module */

static PyMethodDef module_methods[] = {
    {"declares_little", (PyCFunction)(void (*)(void))declares_little, METH_FASTCALL, NULL}, {0},
};
static PyMethodDef program_methods[] = {
    {"cost", (PyCFunction)(void (*)(void))cost, METH_FASTCALL, NULL},
    {"spans", (PyCFunction)(void (*)(void))spans, METH_FASTCALL, NULL},
    {"lines", lines, METH_VARARGS, NULL},
    {0},
};
static PyMethodDef scanner_methods[] = {
    {"feed", feed, METH_O, NULL},          {"finish", finish, METH_NOARGS, NULL},
    {"resume", resume, METH_NOARGS, NULL}, {"jump", jump, METH_O, NULL},
    {"path", path, METH_NOARGS, NULL},     {0},
};
static PyType_Slot program_slots[] = {
    {Py_tp_new, program_new}, {Py_tp_dealloc, program_dealloc}, {Py_tp_methods, program_methods},
    {0},
};
static PyType_Slot scanner_slots[] = {
    {Py_tp_new, scanner_new}, {Py_tp_dealloc, scanner_dealloc}, {Py_tp_methods, scanner_methods},
    {0},
};
static PyType_Spec program_spec = {
    "limits_middleware.scan.json._json_c.Program", sizeof(ProgramObject), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE, program_slots,
};
static PyType_Spec scanner_spec = {
    "limits_middleware.scan.json._json_c.Scanner", sizeof(ScannerObject), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE, scanner_slots,
};

static int exec_module(PyObject *module)
{
    ModuleState *state = PyModule_GetState(module);
    state->program_type = PyType_FromSpec(&program_spec);
    if (PyModule_AddObjectRef(module, "Program", state->program_type) < 0)
        return -1;
    PyObject *scanner_type = PyType_FromModuleAndSpec(module, &scanner_spec, NULL);
    int failed = PyModule_AddObjectRef(module, "Scanner", scanner_type);
    Py_XDECREF(scanner_type);
    return failed ? -1 : PyModule_AddIntConstant(module, "BEST_VECTORS", best_vectors());
}

static void free_module(void *module)
{
    Py_CLEAR(((ModuleState *)PyModule_GetState(module))->program_type);
}

static PyModuleDef_Slot module_slots[] = {{Py_mod_exec, exec_module}, {0}};
static PyModuleDef module_definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "limits_middleware.scan.json._json_c",
    .m_size = sizeof(ModuleState),
    .m_methods = module_methods,
    .m_slots = module_slots,
    .m_free = free_module,
};

PyMODINIT_FUNC PyInit__json_c(void)
{
    return PyModuleDef_Init(&module_definition);
}
