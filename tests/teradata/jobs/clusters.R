rows <- read.delim(file("stdin"), header = FALSE)
found <- kmeans(rows$V2, centers = range(rows$V2))
write.table(data.frame(rows$V1[1], found$centers, found$size), sep = "\t", quote = FALSE, row.names = FALSE, col.names = FALSE)
