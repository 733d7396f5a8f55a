"""One reader for each storage format. An image inside a container file has the path `CONTAINER#MEMBER`."""
