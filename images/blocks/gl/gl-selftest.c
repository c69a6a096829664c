/* Draws a triangle with no display, reads pixels back, and prints the renderer.
 * It uses EGL, or OSMesa when compiled with -DOSMESA.
 *
 * Without a driver, EGL falls back to software in silence. That is a failure if this process may use a GPU.
 * With --gpu it is always one, and with --any never.
 */
#ifdef OSMESA
#include <GL/osmesa.h>
#else
#include <EGL/egl.h>
#include <EGL/eglext.h>
#include <GL/gl.h>
#endif
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SIDE = 64, MAX_DEVICES = 32 };

static int fail(const char *why)
{
    fprintf(stderr, "gl-selftest: %s\n", why);
    return 1;
}

#ifdef OSMESA
static int open_context(void)
{
    static GLubyte picture[SIDE * SIDE * 4];
    OSMesaContext context = OSMesaCreateContext(OSMESA_RGBA, NULL);

    return context && OSMesaMakeCurrent(context, picture, GL_UNSIGNED_BYTE, SIDE, SIDE);
}

/* OSMesa is software by design. */
static int could_use_gpu(void)
{
    return 0;
}
#else
/* A job sees the devices of other jobs too, but cannot open them. */
static int could_use_gpu(void)
{
    glob_t devices = {0};
    int descriptor = -1;

    glob("/dev/nvidia[0-9]*", 0, NULL, &devices);
    glob("/dev/dri/renderD*", GLOB_APPEND, NULL, &devices);
    for (size_t i = 0; i < devices.gl_pathc && descriptor < 0; i++)
        descriptor = open(devices.gl_pathv[i], O_RDWR);
    globfree(&devices);
    return descriptor >= 0 && close(descriptor) == 0;
}

static int make_current(EGLDisplay display)
{
    static const EGLint wanted[] = {
        EGL_SURFACE_TYPE, EGL_PBUFFER_BIT, EGL_RENDERABLE_TYPE, EGL_OPENGL_BIT,
        EGL_RED_SIZE, 8, EGL_GREEN_SIZE, 8, EGL_BLUE_SIZE, 8, EGL_NONE,
    };
    static const EGLint size[] = {EGL_WIDTH, SIDE, EGL_HEIGHT, SIDE, EGL_NONE};
    EGLConfig config;
    EGLint count;

    if (!eglInitialize(display, NULL, NULL) || !eglBindAPI(EGL_OPENGL_API) ||
        !eglChooseConfig(display, wanted, &config, 1, &count) || count < 1)
        return 0;
    EGLSurface surface = eglCreatePbufferSurface(display, config, size);
    EGLContext context = eglCreateContext(display, config, EGL_NO_CONTEXT, NULL);
    return surface != EGL_NO_SURFACE && context != EGL_NO_CONTEXT &&
           eglMakeCurrent(display, surface, surface, context);
}

/* GPUs come before Mesa's software device. A job may be barred from some of them, so try each. */
static int open_context(void)
{
    PFNEGLQUERYDEVICESEXTPROC query = (PFNEGLQUERYDEVICESEXTPROC)eglGetProcAddress("eglQueryDevicesEXT");
    EGLDeviceEXT devices[MAX_DEVICES];
    EGLint count;

    if (!query || !query(MAX_DEVICES, devices, &count))
        return 0;
    for (int i = 0; i < count; i++)
        if (make_current(eglGetPlatformDisplay(EGL_PLATFORM_DEVICE_EXT, devices[i], NULL)))
            return 1;
    return 0;
}
#endif

static int pixel_is(int x, int y, int red, int green, int blue)
{
    GLubyte pixel[4] = {1, 1, 1, 1};

    glReadPixels(x, y, 1, 1, GL_RGBA, GL_UNSIGNED_BYTE, pixel);
    return pixel[0] == red && pixel[1] == green && pixel[2] == blue;
}

int main(int argc, char **argv)
{
    int need_gpu = argc == 2 && !strcmp(argv[1], "--gpu");

    if (argc == 1) {
        need_gpu = could_use_gpu();
    } else if (!need_gpu && (argc > 2 || strcmp(argv[1], "--any"))) {
        fputs("usage: gl-selftest [--gpu|--any]\n", stderr);
        return 2;
    }
    if (!open_context())
        return fail("no device gives an OpenGL context");

    glViewport(0, 0, SIDE, SIDE);
    glClearColor(0, 0, 1, 1);
    glClear(GL_COLOR_BUFFER_BIT);
    glColor3f(1, 0, 0);
    glBegin(GL_TRIANGLES);
    glVertex2f(-0.5f, -0.5f);
    glVertex2f(0.5f, -0.5f);
    glVertex2f(0, 0.5f);
    glEnd();
    if (!pixel_is(SIDE / 2, SIDE / 2, 255, 0, 0) || !pixel_is(0, 0, 0, 0, 255))
        return fail("the picture is not a red triangle on blue");

    const char *renderer = (const char *)glGetString(GL_RENDERER);
    printf("renderer: %s\n", renderer);
    if (need_gpu && (strstr(renderer, "llvmpipe") || strstr(renderer, "softpipe")))
        return fail("that is software rendering: the GPU or its driver did not reach the container");
    return 0;
}
