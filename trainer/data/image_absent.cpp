// Takes the place of image.cpp where its libraries are missing.
#include "trainer/data/image.h"

namespace allstep::trainer {

void require_image_support() {
  refuse("this allstep was built without JPEG and PNG support; install the development files of ",
         "libjpeg, libpng and libexif, and build it again");
}

Image decode_image(std::string_view /*file*/, const DecodeOptions& /*options*/) {
  require_image_support();
  return {};
}

}  // namespace allstep::trainer
