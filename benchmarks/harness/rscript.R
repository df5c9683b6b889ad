# Times the code in a folder on the arrays there: a first call, then a burst of warm ones.
# An array's file holds doubles: its number of axes, their lengths, and its values by columns.
arguments <- commandArgs(trailingOnly = TRUE)
setwd(arguments[1])
package <- arguments[2]
burst_seconds <- as.numeric(arguments[3])

if (!nzchar(system.file(package = package))) {
  file.create("absent")
  quit()
}
suppressPackageStartupMessages(library(package, character.only = TRUE))

read_array <- function(file) {
  numbers <- readBin(file, "double", file.size(file) / 8)
  axes <- numbers[1]
  values <- numbers[-seq_len(axes + 1)]
  if (axes > 1) array(values, numbers[1 + seq_len(axes)]) else values
}

write_array <- function(values, file) {
  values <- as.array(values)
  writeBin(as.double(c(length(dim(values)), dim(values), values)), file)
}

files <- list.files(pattern = "\\.in$")
arrays <- setNames(lapply(files, read_array), sub("\\.in$", "", files))
code <- parse("code.R")
seconds <- c()
while (length(seconds) < 2 || sum(seconds[-1]) < burst_seconds && length(seconds) < 200) {
  start <- Sys.time()
  answer <- eval(code, arrays)
  seconds <- c(seconds, as.numeric(Sys.time() - start, units = "secs"))
}
write_array(answer, "answer.out")
write_array(seconds, "seconds.out")
