#include "train/scores/regions.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    VL_LIST(double) run;
    size_t last_group;   /* where in the run the latest brackets begin */
    bool closed, opened; /* brackets, since the last number */
    bool after_mark, run_is_marked;
    vl_regions found[2]; /* of bare runs, and of marked ones */
} scanner;

static void end_run(scanner *self)
{
    const double *v = self->run.items;
    size_t count = self->run.count;
    vl_regions *found = &self->found[self->run_is_marked];
    for (size_t i = 0; count % 4 == 0 && i < count; i += 4)
        VL_PUSH(found, (vl_region){v[i], v[i + 1], v[i + 2], v[i + 3]});
    for (size_t i = 0; count % 4 == 2 && i < count; i += 2)
        VL_PUSH(found, (vl_region){v[i], v[i + 1], v[i], v[i + 1], .is_point = true});
    self->run.count = self->last_group = 0;
}

static void meet_prose(scanner *self)
{
    end_run(self);
    self->after_mark = false;
}

/* One that enters or leaves brackets starts a new run, so "car 2 (1,2),(3,4)" has one box. */
static void add_number(scanner *self, double number)
{
    if (self->closed != self->opened || (self->after_mark && !self->run_is_marked))
        end_run(self);
    if (!self->run.count)
        self->run_is_marked = self->after_mark;
    if (self->opened)
        self->last_group = self->run.count;
    self->closed = self->opened = self->after_mark = false;
    VL_PUSH(&self->run, number);
}

static const char *skip_digits(const char *at)
{
    return at + strspn(at, "0123456789");
}

/* `at` is followed by a NUL somewhere. Returns the end of what it has read. */
static const char *read_number(scanner *self, const char *at)
{
    const char *end = skip_digits(at + (*at == '-'));
    if (*end == '.' && isdigit((unsigned char)end[1]))
        end = skip_digits(end + 1);
    char *digits = vl_duplicate(at, (size_t)(end - at));
    double number = strtod(digits, NULL);
    free(digits);
    if (isalpha((unsigned char)*end) || !isfinite(number))
        meet_prose(self);
    else
        add_number(self, number);
    return end;
}

static const char *read_word(scanner *self, const char *at)
{
    const char *end = at;
    while (isalnum((unsigned char)*end) || *end == '_')
        end++;
    if (strchr("xyXY", *at) && skip_digits(at + 1) == end)
        self->after_mark = true;
    else
        meet_prose(self);
    return end;
}

static const char *read_next(scanner *self, const char *at)
{
    static const char location[] = "<loc_";
    const char *digits = at + (*at == '-');
    if (isdigit((unsigned char)digits[*digits == '.']))
        return read_number(self, at);
    if (isalpha((unsigned char)*at))
        return read_word(self, at);
    if (vl_starts_with(at, location)) {
        self->after_mark = true;
        return at + strlen(location);
    }
    if (*at && strchr(")]}", *at))
        self->closed = true;
    else if (*at && strchr("([{", *at))
        self->opened = self->after_mark = true;
    else if (!*at || !strchr(" \t\r\n,=:\"'>", *at))
        meet_prose(self);
    return at + 1;
}

vl_regions vl_regions_in(vl_passage text)
{
    scanner self = {0};
    char *copy = vl_duplicate(text.text, text.size);
    for (const char *at = copy; at < copy + text.size;)
        at = read_next(&self, at);
    if (self.last_group && !self.closed) /* the text was cut within them */
        self.run.count = self.last_group;
    end_run(&self);
    free(self.run.items);
    free(copy);
    bool has_marked = self.found[true].count;
    free(self.found[!has_marked].items);
    return self.found[has_marked];
}

vl_regions vl_boxes_in(vl_passage text)
{
    vl_regions regions = vl_regions_in(text);
    size_t kept = 0;
    for (size_t i = 0; i < regions.count; i++)
        if (!regions.items[i].is_point)
            regions.items[kept++] = regions.items[i];
    regions.count = kept;
    return regions;
}
